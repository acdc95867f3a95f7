//! A layout is an index map. The stored stage has its axes in memory order, the last being the one that vectors run
//! along, and consumers go through a view with the shape of the source stage.

use tilery_ir::te::{Compute, Source, Tensor};
use tilery_ir::{Cond, Constraints, Expr, Var};

use crate::analysis::{
    Access, Contraction, Domain, LoopAxis, is_epilogue, list_extents, list_indices, substitute_axes,
};
use crate::cost::estimate_element_count;
use crate::cost::graph::{MAX_PRODUCER_DEPTH, MAX_REPACKING_EXPANSION};

pub struct LoweredStage {
    /// Has the shape of the source stage, and loads only `stored`.
    pub view: Tensor,
    /// Always elementwise. For a reduction it loads the accumulator, so that a consumer can become the epilogue.
    pub stored: Tensor,
}

impl LoweredStage {
    /// The axes of `stored` are the spatial axes of `domain`.
    pub(super) fn new(domain: &Domain, stored: Tensor) -> LoweredStage {
        let axes = domain.source.as_compute().map(|compute| compute.axes.clone()).unwrap_or_default();
        let body = stored.at(domain.spatial_axes.iter().map(|axis| &axis.source_index));
        let source = Source::Compute(Compute { axes, reduction: None, body });
        LoweredStage { view: Tensor::new("view", stored.dtype(), domain.source.shape().to_vec(), source), stored }
    }
}

/// Repacks each constant that vectors along the last spatial axis would load with a stride.
pub fn pack_constants(mut domain: Domain) -> Domain {
    let (Some(vector_axis), constraints) = (domain.spatial_axes.last(), domain.build_constraints()) else {
        return domain;
    };
    for load in Access::collect_loads(&domain.body) {
        let all_axes = domain.reduction_axes.iter().chain(&domain.spatial_axes);
        let axes: Vec<LoopAxis> =
            all_axes.filter(|x| load.indices.iter().any(|i| i.uses_var(&x.var))).cloned().collect();
        let is_static_axis = |var: &Var| axes.iter().any(|axis| axis.var == *var && axis.extent.as_const().is_some());
        let bounds_checks =
            load.indices.iter().zip(load.buffer.shape()).map(|(index, extent)| index.is_in_range(extent));
        let is_packable = load.offset.uses_var(&vector_axis.var)
            && !load.is_contiguous(&vector_axis.var)
            && load.is_constant()
            && load.indices.iter().all(|index| !index.has_var_where(&mut |var| !is_static_axis(var)))
            && estimate_element_count(&list_extents(&axes))
                <= MAX_REPACKING_EXPANSION * estimate_element_count(load.buffer.shape())
            && constraints.can_prove(&Cond::all(bounds_checks));
        if is_packable {
            let strided_load = load.to_expr();
            let value = inline_constants(&strided_load, &constraints);
            let packed = Tensor::compute("packed", &list_extents(&axes), |i| substitute_axes(&value, &axes, i));
            let packed_load = packed.at(list_indices(&axes));
            domain.body = domain.body.replace_nodes(&mut |node| (*node == strided_load).then(|| packed_load.clone()));
        }
    }
    domain
}

/// The weights of `contraction` in terms of the constants that the model holds.
pub fn inline_weights(contraction: &Contraction) -> Expr {
    inline_constants(&contraction.weights.to_expr(), &contraction.domain.build_constraints())
}

/// Inlines the constant stages that `expr` loads, down to the model's data or the output of a reduction.
fn inline_constants(expr: &Expr, constraints: &Constraints) -> Expr {
    (0..MAX_PRODUCER_DEPTH).fold(expr.clone(), |expr, _| {
        expr.map_loads(&mut |buffer, indices| {
            let producer = Some(Tensor::from_buffer(buffer)).filter(|x| x.is_constant() && x.as_compute().is_some())?;
            Some(producer.inline_element(indices).filter(|value| !is_epilogue(value))?.simplify(constraints))
        })
    })
}
