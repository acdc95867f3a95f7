use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// An integer variable. Each one created is distinct, whatever its name; they are ordered by creation.
#[derive(Clone)]
pub struct Var(Arc<Declaration>);

struct Declaration {
    id: u64,
    name: Box<str>,
    is_size: bool,
}

impl Var {
    pub fn new(name: &str) -> Var {
        Var::new_unique(name, false)
    }

    /// A symbolic size: never negative, and fixed for a whole call.
    pub fn size(name: &str) -> Var {
        Var::new_unique(name, true)
    }

    fn new_unique(name: &str, is_size: bool) -> Var {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Var(Arc::new(Declaration { id: NEXT_ID.fetch_add(1, Relaxed), name: name.into(), is_size }))
    }

    /// A new variable of the same name and kind.
    pub fn duplicate(&self) -> Var {
        Var::new_unique(self.name(), self.is_size())
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is_size(&self) -> bool {
        self.0.is_size
    }
}

impl PartialEq for Var {
    fn eq(&self, other: &Var) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Var {}

impl Ord for Var {
    fn cmp(&self, other: &Var) -> Ordering {
        self.0.id.cmp(&other.0.id)
    }
}

impl PartialOrd for Var {
    fn partial_cmp(&self, other: &Var) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Var {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl fmt::Debug for Var {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
