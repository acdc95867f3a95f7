//! The iteration domain of a stage, with loop axes that can be split, fused and reordered.

use tilery_arith::{Atom, Op};
use tilery_ir::te::{Compute, Range, Reducer, Reduction, Source, Tensor};
use tilery_ir::{Constraints, Expr, Index, Var};

use super::Access;

#[derive(Clone)]
pub struct LoopAxis {
    pub var: Var,
    pub extent: Index,
    /// For a spatial axis, its value in terms of the axes of the source stage.
    pub source_index: Index,
}

/// No axis has an extent of one.
#[derive(Clone)]
pub struct Domain {
    pub source: Tensor,
    pub spatial_axes: Vec<LoopAxis>,
    pub reduction_axes: Vec<LoopAxis>,
    pub reducer: Option<Reducer>,
    pub body: Expr,
}

pub fn list_extents(axes: &[LoopAxis]) -> Vec<Index> {
    axes.iter().map(|axis| axis.extent.clone()).collect()
}

pub fn list_indices(axes: &[LoopAxis]) -> Vec<Index> {
    axes.iter().map(|axis| (&axis.var).into()).collect()
}

pub fn count_iterations(axes: &[LoopAxis]) -> Index {
    axes.iter().map(|axis| &axis.extent).product()
}

/// `expr` with `axes` replaced by `indices`.
pub fn substitute_axes(expr: &Expr, axes: &[LoopAxis], indices: &[Index]) -> Expr {
    expr.substitute(&|var| axes.iter().position(|axis| axis.var == *var).map(|axis| indices[axis].clone()))
}

pub fn simplify_stage(stage: Tensor) -> Tensor {
    let constraints = stage.build_constraints();
    stage.map_exprs(&mut |expr| expr.simplify(&constraints))
}

impl LoopAxis {
    pub fn new(extent: Index, source_index: Index) -> LoopAxis {
        LoopAxis { var: Var::new("i"), extent, source_index }
    }

    /// An axis that the source stage does not have.
    pub fn from_extent(extent: impl Into<Index>) -> LoopAxis {
        LoopAxis::new(extent.into(), Index::ZERO)
    }

    /// One axis that runs over all of `axes`, in row-major order.
    pub fn from_fused(axes: &[LoopAxis]) -> LoopAxis {
        let source_indices: Vec<Index> = axes.iter().map(|axis| axis.source_index.clone()).collect();
        LoopAxis::new(count_iterations(axes), Index::flatten(&source_indices, &list_extents(axes)))
    }

    pub fn to_range(&self) -> Range {
        Range { var: self.var.clone(), extent: self.extent.clone() }
    }
}

impl Domain {
    pub fn from_stage(stage: &Tensor) -> Option<Domain> {
        let Compute { axes, reduction, body } = stage.as_compute()?;
        let spatial_axes: Vec<LoopAxis> =
            axes.iter().zip(stage.shape()).map(|(var, extent)| LoopAxis::new(extent.clone(), var.into())).collect();
        let ranges = reduction.iter().flat_map(|reduction| &reduction.axes);
        let reduction_axes: Vec<LoopAxis> =
            ranges.map(|range| LoopAxis::new(range.extent.clone(), (&range.var).into())).collect();
        let rename_var = |var: &Var| {
            let axis = spatial_axes.iter().chain(&reduction_axes).find(|x| x.source_index.as_var() == Some(var))?;
            Some(if axis.extent.is_const(1) { Index::ZERO } else { (&axis.var).into() })
        };
        let (body, reducer) = (body.substitute(&rename_var), reduction.as_ref().map(|x| x.reducer.clone()));
        let mut domain = Domain { source: stage.clone(), spatial_axes, reduction_axes, reducer, body };
        domain.spatial_axes.retain(|axis| !axis.extent.is_const(1));
        domain.reduction_axes.retain(|axis| !axis.extent.is_const(1));
        if domain.reduction_axes.iter().any(|axis| axis.extent.is_const(0)) {
            domain.body = domain.reducer.as_ref()?.get_identity(stage.dtype()).into();
            domain.reduction_axes.clear();
        }
        domain.reducer = domain.reducer.filter(|_| !domain.reduction_axes.is_empty());
        domain.simplify_body();
        Some(domain)
    }

    pub fn iterate_axes(&self) -> impl Iterator<Item = &LoopAxis> {
        self.spatial_axes.iter().chain(&self.reduction_axes)
    }

    pub fn build_constraints(&self) -> Constraints {
        let mut constraints = Constraints::default();
        self.iterate_axes().for_each(|axis| constraints.bind_var(&axis.var, &axis.extent));
        constraints
    }

    pub fn simplify_body(&mut self) {
        self.body = self.body.simplify(&self.build_constraints());
    }

    /// Of the loads that pass `is_eligible`, the first that depends on the most axes and then has the largest buffer.
    pub fn find_main_load(&self, is_eligible: &dyn Fn(&Access) -> bool) -> Option<Access> {
        let loads = Access::collect_loads(&self.body).into_iter().filter(is_eligible);
        loads.rev().max_by_key(|load| load.rank_importance(self.iterate_axes().map(|axis| &axis.var)))
    }

    /// Splits and reorders the axes so that the main load goes through memory in order.
    pub fn order_by_main_load(&mut self, is_eligible: &dyn Fn(&Access) -> bool) {
        while let Some((var, factor)) = self.find_main_load(is_eligible).and_then(|x| self.find_split(&x.offset)) {
            self.split_axis(&var, &factor);
        }
        let Some(load) = self.find_main_load(is_eligible) else { return };
        let estimate_stride = |axis: &LoopAxis| load.estimate_stride(&axis.var, &axis.extent);
        for axes in [&mut self.spatial_axes, &mut self.reduction_axes] {
            // An axis that the load does not depend on keeps its index.
            let indices: Vec<usize> = (0..axes.len()).filter(|index| load.offset.uses_var(&axes[*index].var)).collect();
            let mut sorted: Vec<LoopAxis> = indices.iter().map(|index| axes[*index].clone()).collect();
            sorted.sort_by(|a, b| estimate_stride(b).total_cmp(&estimate_stride(a)));
            indices.into_iter().zip(sorted).for_each(|(index, axis)| axes[index] = axis);
        }
    }

    /// An axis and a factor of its extent, such that `offset` uses both the quotient and the remainder.
    fn find_split(&self, offset: &Index) -> Option<(Var, Index)> {
        let iterate_atoms = || offset.terms().iter().flat_map(|term| &term.factors);
        iterate_atoms().find_map(|atom| {
            let Atom::Op(Op::Div | Op::Mod, operands) = atom else { return None };
            let (axis, factor) = (self.iterate_axes().find(|x| operands.0.as_var() == Some(&x.var))?, &operands.1);
            let uses_both = iterate_atoms().any(|other| other != atom && other.uses_var(&axis.var));
            let outer_extent =
                axis.extent.exact_div(factor).filter(|_| !factor.has_var_where(&mut |var| !var.is_size()))?;
            (uses_both && !outer_extent.is_const(1)).then(|| (axis.var.clone(), factor.clone()))
        })
    }

    fn split_axis(&mut self, var: &Var, factor: &Index) {
        for axes in [&mut self.spatial_axes, &mut self.reduction_axes] {
            if let Some(index) = axes.iter().position(|axis| axis.var == *var) {
                let LoopAxis { extent, source_index, .. } = &axes[index];
                let outer = LoopAxis::new(extent / factor, source_index / factor);
                let inner = LoopAxis::new(factor.clone(), source_index % factor);
                self.body = self.body.replace_var(var, &(&outer.var * factor + &inner.var));
                axes.splice(index..=index, [outer, inner]);
            }
        }
        self.simplify_body();
    }

    /// Fuses adjacent reduction axes where no condition uses them and the loads that `must_be_linear` stay so.
    pub fn fuse_reduction_axes(&mut self, must_be_linear: &dyn Fn(&Access) -> bool) {
        for inner in (1..self.reduction_axes.len()).rev() {
            let pair = &self.reduction_axes[inner - 1..=inner];
            let fused = LoopAxis::from_extent(count_iterations(pair));
            let body = substitute_axes(&self.body, pair, &Index::from(&fused.var).unflatten(&list_extents(pair)));
            let is_acceptable = |load: &Access| !must_be_linear(load) || load.get_stride(&fused.var).is_some();
            let mut is_only_in_loads = true;
            body.walk(&mut |node| {
                is_only_in_loads &=
                    node.iter_operands().count() > 0 || node.as_load().is_some() || !node.uses_var(&fused.var)
            });
            if is_only_in_loads && Access::collect_loads(&body).iter().all(is_acceptable) {
                self.reduction_axes.splice(inner - 1..=inner, [fused]);
                self.body = body;
            }
        }
    }

    /// The stage over the current axes.
    pub fn to_tensor(&self, name: &str) -> Tensor {
        let ranges = self.reduction_axes.iter().map(LoopAxis::to_range);
        let reduction = self.reducer.clone().map(|reducer| Reduction { reducer, axes: ranges.collect() });
        let axes = self.spatial_axes.iter().map(|axis| axis.var.clone()).collect();
        let compute = Compute { axes, reduction, body: self.body.clone() };
        Tensor::new(name, self.body.dtype(), list_extents(&self.spatial_axes), Source::Compute(compute))
    }
}
