//! RoiAlign, whose sample counts depend on each region's size. Vectors run along the channels.

use multiversion::multiversion;
use tilery_base::DType;
use tilery_base::host::RoiAlign;

use super::parallel::{get_items_per_task, run_tasks};
use super::{allocate_zeros, get_elements_mut};
use crate::pool::ThreadTeam;
use crate::{Error, Result, Tensor};

const LANE_COUNT: usize = 16;
const MAX_SAMPLES_PER_BIN: f32 = 65536.0;
/// With fewer channel blocks than this, the regions are divided among tasks too.
const MIN_TASK_COUNT: usize = 4;

type Vector = [f32; LANE_COUNT];

/// A weighted row or column of the image.
#[derive(Clone, Copy)]
struct Tap {
    offset: usize,
    weight: f32,
}

/// One bin of a region along one axis.
struct Bin {
    taps: std::ops::Range<usize>,
    /// Whether some sample is outside the image, where it counts as zero, or there is no sample.
    has_zero_sample: bool,
}

/// The bins of all regions: for each region those of the rows, then those of the columns.
#[derive(Default)]
struct SamplingTable {
    bins: Vec<Bin>,
    taps: Vec<Tap>,
}

impl SamplingTable {
    /// Appends the bins along `axis` of a region from `start` to `end`, and returns their total tap count.
    fn append_bins(
        &mut self,
        options: &RoiAlign,
        axis: usize,
        [start, end]: [f32; 2],
        extent: usize,
        stride: usize,
    ) -> Result<usize> {
        let length = if options.is_half_pixel { end - start } else { (end - start).max(1.0) };
        let bin_size = length / options.bin_counts[axis] as f32;
        let sample_count = if options.sampling_ratio > 0 { options.sampling_ratio as f32 } else { bin_size.ceil() };
        if sample_count > MAX_SAMPLES_PER_BIN {
            return Err(Error::new_failed(format!(
                "a region from {start} to {end} needs {sample_count} samples per bin, but the limit is {MAX_SAMPLES_PER_BIN}"
            )));
        }
        let (initial_tap_count, scale) = (self.taps.len(), if options.takes_max { 1.0 } else { sample_count.recip() });
        for bin_index in 0..options.bin_counts[axis] {
            let (first_tap, mut has_zero_sample) = (self.taps.len(), sample_count as usize == 0);
            for sample_index in 0..sample_count as usize {
                let coordinate =
                    start + bin_index as f32 * bin_size + (sample_index as f32 + 0.5) * bin_size / sample_count;
                if extent == 0 || !(-1.0..=extent as f32).contains(&coordinate) {
                    has_zero_sample = true;
                    continue;
                }
                let low = (coordinate as usize).min(extent - 1);
                let fraction = if low + 1 < extent { coordinate.max(0.0) - low as f32 } else { 0.0 };
                for (pixel, weight) in [(low, 1.0 - fraction), ((low + 1).min(extent - 1), fraction)] {
                    let tap = Tap { offset: pixel * stride, weight: weight * scale };
                    // In a sum, neighboring samples share their pixels.
                    match self.taps[first_tap..].iter_mut().rev().take(2).find(|other| other.offset == tap.offset) {
                        Some(other) if !options.takes_max => other.weight += tap.weight,
                        _ => self.taps.push(tap),
                    }
                }
            }
            self.bins.push(Bin { taps: first_tap..self.taps.len(), has_zero_sample });
        }
        Ok(self.taps.len() - initial_tap_count)
    }
}

/// One region's output for one block of channels.
struct Tile<'a> {
    batch_index: usize,
    bins: &'a [Bin],
    /// The number of pixel reads for each channel.
    read_count: usize,
    output: &'a mut [f32],
}

pub fn align_regions(
    team: &mut ThreadTeam,
    [x, regions, batch_indices]: [&Tensor; 3],
    options: &RoiAlign,
) -> Result<Tensor<'static>> {
    let [batch_size, channel_count, height, width] = [0, 1, 2, 3].map(|axis| x.shape()[axis]);
    let (region_count, [row_count, column_count]) = (regions.shape()[0], options.bin_counts);
    let mut pooled = allocate_zeros(DType::F32, &[region_count, channel_count, row_count, column_count])?;
    if pooled.count_elements() == 0 {
        return Ok(pooled);
    }
    let (mut table, mut summaries) = (SamplingTable::default(), Vec::new());
    for (region, batch_index) in regions.bytes().as_chunks::<16>().0.iter().zip(batch_indices.iter_elements()) {
        let batch_index = batch_index.to_int();
        if !(0..batch_size as i128).contains(&batch_index) {
            return Err(Error::new_failed(format!("a batch index is out of range: {batch_index} of {batch_size}")));
        }
        let (scale, shift) =
            (f32::from_bits(options.spatial_scale_bits), if options.is_half_pixel { 0.5 } else { 0.0 });
        let [left, top, right, bottom] = bytemuck::pod_read_unaligned::<[f32; 4]>(region).map(|x| x * scale - shift);
        let row_taps = table.append_bins(options, 0, [top, bottom], height, width)?;
        let column_taps = table.append_bins(options, 1, [left, right], width, 1)?;
        summaries.push((batch_index as usize, row_taps * column_taps));
    }

    let (block_count, bin_count) = (channel_count.div_ceil(LANE_COUNT), row_count * column_count);
    let group_count = MIN_TASK_COUNT.div_ceil(block_count);
    let mut tile_lists: Vec<Vec<Tile>> = std::iter::repeat_with(Vec::new).take(block_count * group_count).collect();
    let outputs = get_elements_mut::<f32>(&mut pooled).chunks_mut(channel_count * bin_count);
    for (region_index, (output, bins)) in outputs.zip(table.bins.chunks(row_count + column_count)).enumerate() {
        let ((batch_index, read_count), group) = (summaries[region_index], region_index * group_count / region_count);
        for (block, output) in output.chunks_mut(LANE_COUNT * bin_count).enumerate() {
            tile_lists[group * block_count + block].push(Tile { batch_index, bins, read_count, output });
        }
    }
    let list_cost = 4 * summaries.iter().map(|(_, read_count)| read_count).sum::<usize>() / group_count;
    let (lists_per_task, pixels) = (get_items_per_task(tile_lists.len(), list_cost), x.bytes().as_chunks::<4>().0);
    run_tasks(team, tile_lists.chunks_mut(lists_per_task).enumerate(), |(task_index, lists)| {
        let mut packed = Vec::new();
        for (tiles, list_index) in lists.iter_mut().zip(task_index * lists_per_task..) {
            tiles.sort_by_key(|tile| tile.batch_index);
            for tiles in tiles.chunk_by_mut(|a, b| a.batch_index == b.batch_index) {
                // Lanes past the last channel repeat it.
                let planes = std::array::from_fn(|lane| {
                    let channel = (list_index % block_count * LANE_COUNT + lane).min(channel_count - 1);
                    &pixels[(tiles[0].batch_index * channel_count + channel) * height * width..][..height * width]
                });
                pool_tiles(&planes, &table.taps, options, tiles, &mut packed);
            }
        }
    });
    Ok(pooled)
}

/// Interleaves `planes` into `packed` first, if `tiles` read more pixels than a plane has.
#[multiversion(targets("x86_64+avx2+fma"))]
fn pool_tiles(
    planes: &[&[[u8; 4]]; LANE_COUNT],
    taps: &[Tap],
    options: &RoiAlign,
    tiles: &mut [Tile],
    packed: &mut Vec<Vector>,
) {
    let gather = |offset: usize| -> Vector { std::array::from_fn(|lane| f32::from_le_bytes(planes[lane][offset])) };
    let is_packed = tiles.iter().map(|tile| tile.read_count).sum::<usize>() > planes[0].len();
    if is_packed {
        packed.clear();
        packed.extend((0..planes[0].len()).map(gather));
    }
    let packed = &packed[..];
    for tile in tiles {
        match is_packed {
            true => pool_tile(|offset| packed[offset], taps, options, tile),
            false => pool_tile(gather, taps, options, tile),
        }
    }
}

#[inline(always)]
fn pool_tile(load: impl Fn(usize) -> Vector, taps: &[Tap], options: &RoiAlign, tile: &mut Tile) {
    let (rows, columns) = tile.bins.split_at(options.bin_counts[0]);
    let bin_count = rows.len() * columns.len();
    let channel_count = tile.output.len() / bin_count;
    for (row_index, row) in rows.iter().enumerate() {
        for (column_index, column) in columns.iter().enumerate() {
            let (row_taps, column_taps) = (&taps[row.taps.clone()], &taps[column.taps.clone()]);
            let result = if options.takes_max {
                let initial = if row.has_zero_sample || column.has_zero_sample { 0.0 } else { f32::NEG_INFINITY };
                reduce_taps(&load, row_taps, column_taps, initial, |max, x| if x > max || x.is_nan() { x } else { max })
            } else {
                reduce_taps(&load, row_taps, column_taps, 0.0, |sum, x| sum + x)
            };
            for (channel, value) in result.into_iter().enumerate().take(channel_count) {
                tile.output[channel * bin_count + row_index * columns.len() + column_index] = value;
            }
        }
    }
}

#[inline(always)]
fn reduce_taps(
    load: &impl Fn(usize) -> Vector,
    rows: &[Tap],
    columns: &[Tap],
    initial: f32,
    combine: impl Fn(f32, f32) -> f32,
) -> Vector {
    let mut result = [initial; LANE_COUNT];
    for row in rows {
        for column in columns {
            let (pixel, weight) = (load(row.offset + column.offset), row.weight * column.weight);
            for lane in 0..LANE_COUNT {
                result[lane] = combine(result[lane], weight * pixel[lane]);
            }
        }
    }
    result
}
