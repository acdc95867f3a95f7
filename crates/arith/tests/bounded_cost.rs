//! Expressions and queries far larger than usual, on which an unbounded analysis would not finish.

use tilery_arith::{Cond, Constraints, Index, Var};

fn create_clamped_sizes(count: usize) -> Vec<Index> {
    (0..count).map(|_| Index::from(Var::size("count")).clamp_max(300)).collect()
}

#[test]
fn a_comparison_with_a_sum_of_minima_expands_only_while_it_is_short() {
    let count_conjuncts = |count| {
        let total: Index = create_clamped_sizes(count).iter().sum();
        Index::from(Var::new("i")).less_than(total).get_conjuncts().len()
    };
    assert_eq!([1, 4, 5, 900].map(count_conjuncts), [2, 16, 1, 1]);
}

#[test]
fn an_oversized_query_is_still_proved_from_one_guard() {
    let (extents, index) = (create_clamped_sizes(200), Index::from(Var::new("i")));
    let total: Index = extents.iter().sum();
    let offset = &index - (&total - &extents[0]);
    let constraints = Constraints::default().with_assumption(&index.less_than(&total));
    assert!(constraints.can_prove_non_negative(&(&extents[0] - 1 - &offset)));
    assert!(!constraints.can_prove_non_negative(&(&extents[0] - 2 - &offset)));
}

#[test]
fn repeated_clamps_do_not_nest() {
    let size = Index::from(Var::size("n"));
    let shortened = (0..100).fold(size.clone(), |extent, _| (extent - 2).clamp_min(0));
    assert_eq!(shortened, (size - 200).clamp_min(0));
}

#[test]
fn a_cached_result_is_not_reused_under_other_constraints() {
    let (var, size) = (Var::new("i"), Index::from(Var::size("n")));
    let is_in_bounds: Cond = (&var / 2).less_than(&size);
    for _ in 0..2 {
        assert!(Constraints::default().with_bound_var(&var, &(&size * 2)).can_prove(&is_in_bounds));
        assert!(!Constraints::default().with_bound_var(&var, &(&size * 2 + 1)).can_prove(&is_in_bounds));
    }
}
