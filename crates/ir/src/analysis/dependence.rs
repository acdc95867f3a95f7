//! In which iterations two accesses can refer to the same element.

use std::cell::OnceCell;
use std::cmp::Ordering;

use super::Access;
use super::delinearization::{ImpliedEqualities, build_element_equations};
use crate::{Cond, Constraints, Index, Var};

/// The pairs of an instance of `a` and an instance of `b` that access one element.
pub struct Overlap<'a> {
    a: &'a Access,
    b: &'a Access,
    depth: usize,
    equalities: ImpliedEqualities<'a>,
    /// Built only when the solver is needed.
    system: OnceCell<DependenceSystem>,
}

/// The renamed iteration variables of `b`, and the constraints on both instances.
struct DependenceSystem {
    renamed: Vec<(Var, Index)>,
    constraints: Constraints,
    same_element: Cond,
}

impl DependenceSystem {
    fn rename_vars(&self, index: &Index) -> Index {
        index.substitute(&|var| Some(self.renamed.iter().find(|(old, _)| old == var)?.1.clone()))
    }
}

impl<'a> Overlap<'a> {
    /// Considers instances that agree on their `depth` outermost iteration variables. `None` if they are trivially
    /// disjoint.
    pub fn new(a: &'a Access, b: &'a Access, depth: usize) -> Option<Overlap<'a>> {
        Some(Overlap {
            a,
            b,
            depth,
            equalities: ImpliedEqualities::from_accesses(a, b, depth)?,
            system: OnceCell::new(),
        })
    }

    /// The levels of the common iteration variables on which the instances may differ.
    pub fn get_varying_levels(&self) -> impl Iterator<Item = usize> {
        (self.depth..self.a.context.compute_common_depth(&self.b.context))
            .filter(|level| !self.is_equal_at_level(*level))
    }

    /// Whether the instances trivially have the same value of the common iteration variable at `level`.
    pub fn is_equal_at_level(&self, level: usize) -> bool {
        self.equalities.is_equal_var(&self.a.context.iter_vars[level].var)
            || self.a.context.is_first_iteration(level) && self.b.context.is_first_iteration(level)
    }

    /// Whether `allows_direction` is false without a solver query.
    pub fn is_trivially_infeasible(&self, order: &[(usize, Ordering)]) -> bool {
        order.iter().any(|&(level, ordering)| match ordering {
            Ordering::Equal => false,
            Ordering::Less => self.is_equal_at_level(level) || self.b.context.is_first_iteration(level),
            Ordering::Greater => self.is_equal_at_level(level) || self.a.context.is_first_iteration(level),
        })
    }

    /// Whether some pair of instances may compare as `order` lists, `a` to `b`, at each listed level.
    pub fn allows_direction(&self, order: &[(usize, Ordering)]) -> bool {
        self.allows_direction_where(order, |_| Cond::TRUE)
    }

    /// As `allows_direction`, among the pairs that satisfy `cond`, which receives a function that evaluates an index in
    /// the instance of `b`.
    pub fn allows_direction_where(
        &self,
        order: &[(usize, Ordering)],
        cond: impl FnOnce(&dyn Fn(&Index) -> Index) -> Cond,
    ) -> bool {
        if self.is_trivially_infeasible(order) {
            return false;
        }
        let system = self.system.get_or_init(|| self.build_system());
        let comparisons = order.iter().map(|(level, ordering)| {
            let in_a = Index::from(&self.a.context.iter_vars[*level].var);
            let in_b = system.rename_vars(&in_a);
            match ordering {
                Ordering::Less => in_a.less_than(in_b),
                Ordering::Equal => in_a.equals(in_b),
                Ordering::Greater => in_a.greater_than(in_b),
            }
        });
        let query = Cond::all(comparisons) & system.same_element.clone() & cond(&|index| system.rename_vars(index));
        !query.is_false() && !system.constraints.can_refute(&query)
    }

    /// The direction vectors in which `a` precedes `b`: equal at the outer levels, then less at one, or lexically
    /// earlier.
    pub fn get_forward_directions(&self) -> Vec<Vec<(usize, Ordering)>> {
        let (mut directions, mut equal) = (Vec::new(), Vec::new());
        for level in self.get_varying_levels() {
            directions.push([&equal[..], &[(level, Ordering::Less)]].concat());
            equal.push((level, Ordering::Equal));
        }
        directions.extend(self.a.is_lexically_before(self.b).then_some(equal));
        directions
    }

    fn build_system(&self) -> DependenceSystem {
        let constraints = self.a.context.constraints().clone();
        let mut system = DependenceSystem { renamed: Vec::new(), constraints, same_element: Cond::TRUE };
        let common_depth = self.a.context.compute_common_depth(&self.b.context);
        for (level, iter_var) in self.b.context.iter_vars.iter().enumerate().skip(self.depth) {
            if level >= common_depth || !self.is_equal_at_level(level) {
                let copy = iter_var.var.duplicate();
                system.constraints.bind_var(&copy, &system.rename_vars(&iter_var.extent));
                system.renamed.push((iter_var.var.clone(), copy.into()));
            }
        }
        let equal = build_element_equations(self.a, self.b).into_iter().map(|[x, y]| x.equals(system.rename_vars(&y)));
        // The guards are part of the query, so that the solver detects when they contradict each other.
        let guards =
            self.a.context.guard.clone() & self.b.context.guard.map_indices(&mut |index| system.rename_vars(index));
        system.same_element = Cond::all(equal) & guards;
        system
    }
}

/// Whether an instance of `a` may precede an instance of `b` on the same element, within one iteration of `depth`
/// loops.
pub fn may_precede(a: &Access, b: &Access, depth: usize) -> bool {
    Overlap::new(a, b, depth).is_some_and(|overlap| {
        overlap.get_forward_directions().iter().any(|direction| overlap.allows_direction(direction))
    })
}

/// Whether `a` and `b` may access one element in different iterations of the loop at `level`.
pub fn is_loop_carried(a: &Access, b: &Access, level: usize) -> bool {
    Overlap::new(a, b, level).is_some_and(|overlap| {
        overlap.allows_direction(&[(level, Ordering::Less)])
            || !std::ptr::eq(a, b) && overlap.allows_direction(&[(level, Ordering::Greater)])
    })
}

/// Each pair of accesses to one buffer of which at least one writes, once. A write pairs with itself too.
pub fn find_conflicting_pairs(accesses: &[Access]) -> impl Iterator<Item = (&Access, &Access)> {
    let pairs =
        accesses.iter().enumerate().flat_map(|(access_index, a)| accesses[access_index..].iter().map(move |b| (a, b)));
    pairs.filter(|(a, b)| a.buffer == b.buffer && (a.is_write() || b.is_write()))
}
