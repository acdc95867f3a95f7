//! Layouts named by strings such as `NHWC`, `NCHW16c` and `OIHW8i8o`.
//!
//! An uppercase letter is an axis. A number and a lowercase letter are a block split off that axis, which then counts
//! blocks.

use tilery_ir::te::Tensor;
use tilery_ir::{Cond, Expr, Index};

use crate::shape::select_axes;
use crate::{Result, bail, ensure};

struct Layout(Vec<LayoutAxis>);

struct LayoutAxis {
    /// The capital letter of its axis.
    axis: char,
    block: Option<i64>,
}

impl Layout {
    fn parse(text: &str) -> Result<Layout> {
        let mut parts = Vec::new();
        for token in text.split_inclusive(|c: char| !c.is_ascii_digit()) {
            let mut chars = token.chars();
            let (letter, number) = (chars.next_back().unwrap_or_default(), chars.as_str());
            let block = match number.parse::<i32>() {
                _ if number.is_empty() && letter.is_ascii_uppercase() => None,
                Ok(size) if size > 0 && letter.is_ascii_lowercase() => Some(size.into()),
                _ => bail!("layout {text:?} has {token:?} where an axis such as C or a block such as 16c belongs"),
            };
            parts.push(LayoutAxis { axis: letter.to_ascii_uppercase(), block });
        }
        for LayoutAxis { axis, .. } in &parts {
            let count = parts.iter().filter(|part| part.axis == *axis && part.block.is_none()).count();
            ensure!(count == 1, "layout {text:?} must have axis {axis} exactly once");
        }
        Ok(Layout(parts))
    }

    /// The axes, sorted.
    fn get_sorted_axes(&self) -> Vec<char> {
        let mut axes: Vec<char> = self.0.iter().filter(|part| part.block.is_none()).map(|part| part.axis).collect();
        axes.sort_unstable();
        axes
    }

    /// The indices of the layout axes that `axis` is split into, from most to least significant.
    fn find_subaxes(&self, axis: char) -> Vec<usize> {
        let mut subaxes: Vec<usize> = (0..self.0.len()).filter(|&index| self.0[index].axis == axis).collect();
        subaxes.sort_by_key(|&index| self.0[index].block.is_some());
        subaxes
    }
}

/// `x`, whose layout is `from`, in layout `to`. Where a block does not divide its axis, zeros fill the last one.
pub fn layout_transform(x: &Tensor, from: &str, to: &str) -> Result<Tensor> {
    let (source, target) = (Layout::parse(from)?, Layout::parse(to)?);
    ensure!(source.get_sorted_axes() == target.get_sorted_axes(), "layouts {from:?} and {to:?} have different axes");
    let fits = |(part, extent): (&LayoutAxis, &Index)| part.block.is_none_or(|size| extent.is_const(size));
    let has_layout = source.0.len() == x.rank() && source.0.iter().zip(x.shape()).all(fits);
    ensure!(has_layout, "shape {:?} does not have layout {from:?}", x.shape());
    if from == to {
        return Ok(x.clone());
    }
    let length = |axis: char| select_axes(x.shape(), &source.find_subaxes(axis)).iter().product::<Index>();
    let extent = |part: &LayoutAxis| {
        let blocks = target.0.iter().filter(|other| other.axis == part.axis).filter_map(|other| other.block);
        part.block.map_or_else(|| length(part.axis).div_ceil(blocks.product::<Index>()), Index::from)
    };
    let shape: Vec<Index> = target.0.iter().map(extent).collect();
    Ok(Tensor::compute("layout_transform", &shape, |indices| {
        let (mut source_indices, mut inside) = (vec![Index::ZERO; x.rank()], Cond::TRUE);
        for axis in source.get_sorted_axes() {
            let (read, written) = (source.find_subaxes(axis), target.find_subaxes(axis));
            let logical = Index::flatten(&select_axes(indices, &written), &select_axes(&shape, &written));
            if select_axes(&shape, &written).iter().product::<Index>() != length(axis) {
                inside = inside & logical.less_than(length(axis));
            }
            for (&axis_index, index) in read.iter().zip(logical.unflatten(&select_axes(x.shape(), &read))) {
                source_indices[axis_index] = index;
            }
        }
        Expr::if_then_else(inside, x.at(source_indices), Expr::number(x.dtype(), 0.0))
    }))
}

/// Applies `operator`, which takes and gives batch, channel and spatial axes in that order, to `x` in `layout`, and
/// gives the result in `layout` too. This is how to convolve, pool or normalize in `NHWC`, `NDHWC` or `NCHW8c`.
pub fn apply_in_layout(x: &Tensor, layout: &str, operator: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let spatial = layout.chars().filter(|c| c.is_ascii_uppercase() && !matches!(c, 'N' | 'C'));
    let canonical: String = "NC".chars().chain(spatial).collect();
    layout_transform(&operator(&layout_transform(x, layout, &canonical)?)?, &canonical, layout)
}
