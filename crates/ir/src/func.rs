use crate::{Annotations, Buffer, Stmt, Var};

/// One kernel. Its parameters do not overlap.
#[derive(Clone, Debug)]
pub struct Func {
    pub name: String,
    pub params: Vec<Buffer>,
    /// Every size symbol that the function uses. A caller passes their values in this order.
    pub sizes: Vec<Var>,
    /// Declared at their full logical shapes; lowering shrinks each to what is live at once.
    pub temps: Vec<Buffer>,
    pub annotations: Annotations,
    pub body: Vec<Stmt>,
}

impl Func {
    /// Visits every statement, outer ones first.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Stmt)) {
        self.body.iter().for_each(|stmt| stmt.walk(visit));
    }

    pub fn writes_buffer(&self, buffer: &Buffer) -> bool {
        let mut found = false;
        self.walk(&mut |stmt| found |= stmt.get_written_buffers().contains(&buffer));
        found
    }
}
