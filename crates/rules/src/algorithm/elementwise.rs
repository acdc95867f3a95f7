//! An elementwise stage becomes the epilogue of its producer, or else is laid out as its main input is.

use tilery_base::Target;
use tilery_ir::te::descriptor::Transform;
use tilery_ir::te::{Descriptor, Tensor};
use tilery_ir::{Index, Var};

use super::LoweredStage;
use super::layout::pack_constants;
use crate::analysis::{
    Access, Domain, LoopAxis, count_iterations, list_extents, list_indices, match_transform, substitute_axes,
};

/// `domain` in its memory order, and the one of `fusable` that has been inlined into it, if any.
pub fn fuse_or_reorder<'a>(mut domain: Domain, fusable: &'a [Tensor], target: &Target) -> (Domain, Option<&'a Tensor>) {
    let fuse_producer = |producer| Some((fuse_epilogue(domain.clone(), producer, target)?, Some(producer)));
    fusable.iter().rev().find_map(fuse_producer).unwrap_or_else(|| {
        domain.order_by_main_load(&|load| !load.is_constant());
        (domain, None)
    })
}

/// An epilogue takes over the name and the descriptor of `inlined_producer`.
pub fn store_elementwise(domain: Domain, inlined_producer: Option<&Tensor>) -> LoweredStage {
    let domain = pack_constants(domain);
    let stored = domain.to_tensor(inlined_producer.map_or("map", |producer| producer.name()));
    let inherited = inlined_producer.and_then(|producer| {
        let transform = producer.get_descriptor().as_transform()?;
        let operand = producer.get_operand(transform.operand)?;
        Some(Transform { operand: stored.find_load(&operand)?, ..transform.clone() })
    });
    match inherited.or_else(|| match_transform(&stored)) {
        Some(transform) => LoweredStage::new(&domain, stored.with_descriptor(Descriptor::Transform(transform))),
        None => LoweredStage::new(&domain, stored),
    }
}

/// `domain` with `producer` inlined, if it loads each element of that once and in order.
fn fuse_epilogue(mut domain: Domain, producer: &Tensor, target: &Target) -> Option<Domain> {
    domain.order_by_main_load(&|load| load.buffer == **producer);
    let mut indices = find_sequential_load(&domain, producer)?.indices;
    // The thread blocks of a GPU tile the producer's axes, whereas a CPU's schedule fuses the consumer's as needed.
    let takes_producer_axes = target.as_gpu().is_some();
    if takes_producer_axes {
        domain = reshape_domain(domain, producer.shape(), &indices)?;
        indices = list_indices(&domain.spatial_axes);
    }
    // A transform's selectors refer to its axes.
    if producer.get_descriptor().as_transform().is_some() && indices != list_indices(&domain.spatial_axes) {
        return None;
    }
    let value = producer.inline_element(&indices)?.simplify(&domain.build_constraints());
    domain.body = domain.body.map_loads(&mut |buffer, _| (*buffer == **producer).then(|| value.clone()));
    if takes_producer_axes {
        domain.simplify_body();
    }
    Some(domain)
}

/// The only load of `producer` in `domain`, if that goes through all of it in order.
fn find_sequential_load(domain: &Domain, producer: &Tensor) -> Option<Access> {
    let mut loads = Access::collect_loads(&domain.body);
    loads.retain(|load| load.buffer == **producer);
    let ([load], axes) = (loads.try_into().ok()?, &domain.spatial_axes);
    // The offset of a data-dependent index is only an estimate.
    let is_known = |var: &Var| var.is_size() || axes.iter().any(|axis| axis.var == *var);
    let is_gather = load.indices.iter().any(|index| index.has_var_where(&mut |var| !is_known(var)));
    let is_sequential = load.offset == Index::flatten(&list_indices(axes), &list_extents(axes));
    (!is_gather && is_sequential && producer.count_elements() == count_iterations(axes)).then_some(load)
}

/// `domain` over new axes of `shape`, whose values in terms of the present axes are `indices`.
fn reshape_domain(domain: Domain, shape: &[Index], indices: &[Index]) -> Option<Domain> {
    let old_axes = &domain.spatial_axes;
    let source_indices: Vec<Index> = old_axes.iter().map(|axis| axis.source_index.clone()).collect();
    let create_axis = |(extent, index): (&Index, &Index)| {
        Some(LoopAxis::new(extent.clone(), substitute_axes(&index.into(), old_axes, &source_indices).as_index()?))
    };
    let spatial_axes: Vec<LoopAxis> = shape.iter().zip(indices).map(create_axis).collect::<Option<_>>()?;
    let old_indices = match shape == list_extents(old_axes) {
        true => list_indices(&spatial_axes),
        false => Index::flatten(&list_indices(&spatial_axes), shape).unflatten(&list_extents(old_axes)),
    };
    Some(Domain { spatial_axes, body: substitute_axes(&domain.body, old_axes, &old_indices), ..domain })
}
