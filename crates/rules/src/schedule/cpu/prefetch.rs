//! The software prefetches of a GEMM's register tiles.

use tilery_base::Target;
use tilery_ir::te::descriptor::WeightFormat;
use tilery_ir::{Buffer, Constraints, Index, Stmt, Var};
use tilery_schedule::{Result, Schedule};

use super::gemm::{GemmTiling, KLoops};
use crate::analysis::Access;
use crate::cost::cpu::{
    MAX_PREFETCHED_LINES, MIN_K_BYTES_TO_HIDE_LATENCY, MIN_PANELS_TO_PREFETCH_ROWS, get_cache_line_elements,
    get_resident_bytes,
};
use crate::cost::{div_ceil, estimate_element_count, estimate_extent};
use crate::schedule::group::StageBlock;

/// Each is a buffer and an offset in it.
type CacheLines = Vec<(Buffer, Index)>;

/// A refused prefetch changes nothing, and is no reason to give up the schedule.
pub fn try_prefetch(s: &mut Schedule, var: &Var, buffer: &Buffer, offset: Index) {
    if let Err(error) = s.prefetch(var, buffer, offset) {
        tracing::trace!(buffer = buffer.name(), reason = error.message, "a prefetch was refused");
    }
}

fn exceeds_cache(access: &Access, target: &Target) -> bool {
    access.estimate_buffer_bytes() / target.threads as f64 > get_resident_bytes(target) as f64
}

impl GemmTiling {
    /// `index`, which is in terms of the accumulator's axes, at the start of the loop `var`.
    fn evaluate_at_loop_start(&self, s: &Schedule, index: &Index, var: &Var) -> Result<Index> {
        let (block, mut loops) = (s.lookup_block(&self.accumulator.block)?, s.get_loops(&self.accumulator.block)?);
        let inner_loops = loops.split_off(loops.iter().position(|other| other == var).unwrap_or(0));
        Ok(index
            .substitute(&|axis| block.get_binding(axis))
            .substitute(&|var| inner_loops.contains(var).then_some(Index::ZERO)))
    }

    /// Spreads the prefetch of the next panel evenly over the tiles that use this one.
    pub fn prefetch_next_panel(&self, s: &mut Schedule, row_tiles: Option<&Var>, k_loops: &KLoops) -> Result<()> {
        let (KLoops { loops: k_loops, unroll_factor }, weights) = (k_loops, &self.weights.buffer);
        let start = self.evaluate_at_loop_start(s, &self.weights.offset, &k_loops[0])?;
        let k_extent: Index = self.accumulator.reduction_axes.iter().map(|axis| &axis.extent).product();
        let (elements_per_k, panel_elements) = if self.weight_format == WeightFormat::LowBit {
            let word_count = estimate_element_count(&weights.shape()[1..]) as i64;
            ((word_count / estimate_extent(&k_extent)).max(1), Index::from(word_count))
        } else {
            let row_bytes = self.tile.get_column_count() * self.accumulator.output.dtype().byte_width() as i64;
            let element_count = row_bytes / weights.dtype().byte_width() as i64;
            (element_count, k_extent * element_count)
        };
        let loops: Vec<&Var> = row_tiles.into_iter().chain(k_loops).collect();
        let extents = loops.iter().map(|var| s.extent(var)).collect::<Result<Vec<Index>>>()?;
        let progress = Index::flatten(&loops.iter().copied().map(Index::from).collect::<Vec<_>>(), &extents);
        let reuse_count =
            row_tiles.map_or(Index::ONE, |_| extents[0].clamp_max(self.get_row_count().div_ceil(self.tile.row_count)));
        // The hardware prefetcher does better with weights that are used once.
        if reuse_count.is_const(1) {
            return Ok(());
        }
        let elements_per_step = elements_per_k * unroll_factor;
        let advance = Index::from(elements_per_step).div_ceil(reuse_count.clamp_min(1));
        let distance = (panel_elements + progress * &advance) * (reuse_count - 1).clamp_max(1);
        let (line, innermost) = (get_cache_line_elements(weights.dtype()), &k_loops[k_loops.len() - 1]);
        let line_count = div_ceil(advance.as_const().unwrap_or(elements_per_step / 2), line);
        (0..line_count).try_for_each(|index| s.prefetch(innermost, weights, &start + &distance + index * line))
    }

    /// Spreads the prefetch of the next tile's rows, if they are contiguous, over the panels that use these rows.
    pub fn prefetch_next_rows(
        &self,
        s: &mut Schedule,
        panels: Option<&Var>,
        k_loops: &KLoops,
        target: &Target,
    ) -> Result<()> {
        let accumulator = &self.accumulator;
        let ([row, _], [k], [k_loop], Some(panels)) =
            (&accumulator.spatial_axes[..], &accumulator.reduction_axes[..], &k_loops.loops[..], panels)
        else {
            return Ok(());
        };
        let (Some(k_extent), Some(panel_count)) = (k.extent.as_const(), s.extent(panels)?.as_const()) else {
            return Ok(());
        };
        // `storage_align` replaces the buffer of staggered data.
        let is_data =
            |x: &Buffer| *x != self.weights.buffer && x.shape() == self.data.buffer.shape() && *x != accumulator.output;
        let Some(data) = s.reads(&accumulator.block)?.into_iter().find(is_data) else { return Ok(()) };
        // Data that is produced in the same loop nest is in the cache.
        let (outermost, mut is_cached) = (s.get_loops(&accumulator.block)?.remove(0), false);
        for nest in s.func().body.iter().filter(|stmt| matches!(stmt, Stmt::Loop(x) if x.var == outermost)) {
            nest.walk(&mut |stmt| is_cached |= matches!(stmt, Stmt::Store(x) if x.buffer == data));
        }
        if is_cached
            || panel_count < MIN_PANELS_TO_PREFETCH_ROWS
            || !exceeds_cache(&self.data, target)
            || self.data.offset != &row.var * k_extent + &k.var
        {
            return Ok(());
        }
        let row_padding = data.alignments().first().map_or(0, |x| (x.offset - k_extent).rem_euclid(x.factor));
        let (row_stride, step_count) = (k_extent + row_padding, div_ceil(k_extent, k_loops.unroll_factor).max(1));
        let advance = div_ceil(self.tile.row_count * row_stride, panel_count * step_count);
        let start = self.evaluate_at_loop_start(s, &((&row.var + self.tile.row_count) * row_stride), k_loop)?;
        try_prefetch(s, k_loop, &data, start + (panels * step_count + k_loop) * advance);
        Ok(())
    }

    /// The lines of large tensors that the epilogue accesses for this tile or, if K is short, for the next.
    pub fn list_epilogue_lines(
        &self,
        s: &Schedule,
        epilogue: &StageBlock,
        [row, column]: [&Var; 2],
        target: &Target,
    ) -> Result<CacheLines> {
        let (block, row_count) = (s.lookup_block(&epilogue.block)?, self.tile.row_count);
        let store = Access::collect_loads(&epilogue.output.at(epilogue.spatial_axes.iter().map(|axis| &axis.var)));
        let first_row = if self.estimate_column_bytes() < MIN_K_BYTES_TO_HIDE_LATENCY { row_count } else { 0 };
        let mut lines = CacheLines::new();
        for access in store.iter().chain(&epilogue.loads) {
            let offset =
                Constraints::default().simplify_index(&access.offset.substitute(&|axis| block.get_binding(axis)));
            let is_row_major = offset.decompose_linear(row).is_some_and(|(stride, _)| !stride.is_const(0))
                && offset.decompose_linear(column).is_some_and(|(stride, _)| stride.is_const(1));
            let is_gather =
                |index: &Index| index.has_var_where(&mut |var| !var.is_size() && block.get_binding(var).is_none());
            let is_uncached = s.func().params.contains(&access.buffer) && exceeds_cache(access, target);
            if is_row_major && is_uncached && !access.indices.iter().any(is_gather) {
                let line = get_cache_line_elements(access.buffer.dtype()) as usize;
                for i in first_row..first_row + row_count {
                    let get_line = |j: i64| {
                        (access.buffer.clone(), offset.replace_var(row, &i.into()).replace_var(column, &j.into()))
                    };
                    lines.extend((0..self.tile.get_column_count()).step_by(line).map(get_line));
                }
            }
        }
        lines.truncate(MAX_PREFETCHED_LINES);
        Ok(lines)
    }

    /// For a convolution whose batch axes are image rows, the pixels that this tile is the first to load in the next.
    pub fn list_next_image_row_lines(&self, s: &Schedule, tile_loop: &Var) -> Result<CacheLines> {
        let ([batch_axes @ .., x, _], [tap_y, tap_x, channel]) =
            (&self.accumulator.spatial_axes[..], &self.accumulator.reduction_axes[..])
        else {
            return Ok(CacheLines::new());
        };
        let get_stride = |var: &Var| self.data.get_stride(var)?.as_const().filter(|stride| *stride > 0);
        let y_index = self.data.indices.iter().find(|index| index.uses_var(&tap_y.var));
        let y = batch_axes.iter().find(|axis| y_index.is_some_and(|index| index.uses_var(&axis.var)));
        let (Some(y_stride), Some(image_row_stride), Some(x_stride), Some(1)) =
            (y.and_then(|y| get_stride(&y.var)), get_stride(&tap_y.var), get_stride(&x.var), get_stride(&channel.var))
        else {
            return Ok(CacheLines::new());
        };
        let (pixel_stride, data) = (get_stride(&tap_x.var).unwrap_or(x_stride), &self.data.buffer);
        let row_pixels = (0..self.tile.row_count * x_stride).step_by(pixel_stride as usize);
        let pixels =
            (0..y_stride).step_by(image_row_stride as usize).flat_map(|i| row_pixels.clone().map(move |j| i + j));
        let channels = (0..estimate_extent(&channel.extent)).step_by(get_cache_line_elements(data.dtype()) as usize);
        let offsets = pixels.flat_map(|pixel| channels.clone().map(move |channel| pixel + channel));
        let loops = s.get_loops(&self.accumulator.block)?;
        let inner_loop = &loops[loops.iter().position(|var| var == tile_loop).map_or(0, |index| index + 1)];
        let start =
            self.evaluate_at_loop_start(s, &self.data.offset.replace_var(&tap_y.var, &tap_y.extent), inner_loop)?;
        Ok(offsets.take(MAX_PREFETCHED_LINES).map(|offset| (data.clone(), &start + offset)).collect())
    }
}
