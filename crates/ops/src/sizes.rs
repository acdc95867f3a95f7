use tilery_ir::{Cond, Constraints, Index};

use crate::{Result, bail, ensure};

/// Proves, assumes or requires conditions on symbolic sizes for operators.
pub trait SizeAnalyzer {
    fn can_prove(&self, cond: &Cond) -> bool;

    fn simplify(&self, index: &Index) -> Index;

    /// Whether an expression may rely on `cond`, which usually holds but need not. If not, nothing is known about it.
    fn try_assume_condition(&self, cond: &Cond) -> bool;

    /// Lets an expression rely on `cond`, without which the operands are invalid.
    fn require(&self, cond: &Cond, message: &dyn Fn() -> String) -> Result<()>;

    /// A compact expression equal to the non-negative `index`.
    fn simplify_extent(&self, index: &Index) -> Index {
        self.simplify(index)
    }

    /// `extent` as the extent of a result, which is invalid if it is negative.
    fn check_result_extent(&self, extent: &Index, message: &dyn Fn() -> String) -> Result<Index> {
        self.require(&extent.greater_equal(0), message)?;
        Ok(self.simplify_extent(extent))
    }
}

/// Accepts only conditions that are provable for all sizes.
pub struct StrictAnalyzer;

impl SizeAnalyzer for StrictAnalyzer {
    fn can_prove(&self, cond: &Cond) -> bool {
        Constraints::default().can_prove(cond)
    }

    fn simplify(&self, index: &Index) -> Index {
        Constraints::default().simplify_index(index)
    }

    fn try_assume_condition(&self, cond: &Cond) -> bool {
        self.can_prove(cond)
    }

    fn require(&self, cond: &Cond, message: &dyn Fn() -> String) -> Result<()> {
        match cond {
            _ if self.can_prove(cond) => Ok(()),
            Cond::Const(_) => bail!("{}", message()),
            _ => bail!("{} (for some sizes: {cond} must always hold)", message()),
        }
    }

    /// Sizes for which the extent is negative give an empty result.
    fn check_result_extent(&self, extent: &Index, message: &dyn Fn() -> String) -> Result<Index> {
        ensure!(!self.can_prove(&extent.less_than(0)), "{}", message());
        Ok(self.simplify(&extent.clamp_min(0)))
    }
}

/// The simpler of two extents that are known to be equal.
pub(crate) fn select_simpler_extent(a: &Index, b: &Index) -> Index {
    if b.count_atoms() < a.count_atoms() { b.clone() } else { a.clone() }
}
