//! Non-maximum suppression.
//!
//! Selected boxes are bucketed into strips along one axis, and a candidate is compared only with those in its strips.

use std::ops::RangeInclusive;

use multiversion::multiversion;
use tilery_base::DType;

use super::keys::{Encoder, Key};
use super::parallel::{get_items_per_task, run_tasks};
use super::{AxisSplit, collect_tensor, to_i64_scalar};
use crate::pool::ThreadTeam;
use crate::{Error, Result, Tensor};

const LANE_COUNT: usize = 8;
/// With fewer selectable boxes than this for each strip, more strips save nothing.
const MIN_BOXES_PER_STRIP: usize = 32;

pub struct NmsParameters {
    /// The maximum number of boxes selected per class.
    pub max_boxes_per_class: usize,
    /// A box is suppressed if its intersection over union with a higher-scoring box exceeds this.
    pub iou_threshold: f32,
    /// A box must score above this, unless it is NaN.
    pub score_threshold: f64,
}

#[derive(Clone, Copy, Default)]
struct BoundingBox<T> {
    min: [T; 2],
    max: [T; 2],
    area: T,
}

impl BoundingBox<f32> {
    fn from_bytes(bytes: &[u8; 16], centered: bool) -> BoundingBox<f32> {
        let [a, b, c, d]: [f32; 4] = bytemuck::pod_read_unaligned(bytes);
        let (min, max) = match centered {
            true => ([a - c / 2.0, b - d / 2.0], [a + c / 2.0, b + d / 2.0]),
            false => ([a.min(c), b.min(d)], [a.max(c), b.max(d)]),
        };
        BoundingBox { min, max, area: (max[0] - min[0]).max(0.0) * (max[1] - min[1]).max(0.0) }
    }
}

/// Selected boxes, with one box in each vector lane. Unused lanes are empty boxes.
#[derive(Clone, Default)]
struct Strip {
    vectors: Vec<BoundingBox<[f32; LANE_COUNT]>>,
    len: usize,
}

impl Strip {
    fn push(&mut self, selected: &BoundingBox<f32>) {
        self.vectors.resize(self.len / LANE_COUNT + 1, BoundingBox::default());
        let (vector, lane) = (&mut self.vectors[self.len / LANE_COUNT], self.len % LANE_COUNT);
        for axis in 0..2 {
            (vector.min[axis][lane], vector.max[axis][lane]) = (selected.min[axis], selected.max[axis]);
        }
        vector.area[lane] = selected.area;
        self.len += 1;
    }
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn is_suppressed(strips: &[Strip], candidate: &BoundingBox<f32>, threshold: f32) -> bool {
    // Unlike `f32::min` and `f32::max`, each of these is one instruction.
    let (min, max) = (|a: f32, b: f32| if a < b { a } else { b }, |a: f32, b: f32| if a > b { a } else { b });
    for vector in strips.iter().flat_map(|strip| &strip.vectors) {
        let mut ratios = [0.0; LANE_COUNT];
        for (lane, ratio) in ratios.iter_mut().enumerate() {
            let get_overlap = |axis: usize| {
                max(
                    min(vector.max[axis][lane], candidate.max[axis]) - max(vector.min[axis][lane], candidate.min[axis]),
                    0.0,
                )
            };
            let intersection = get_overlap(0) * get_overlap(1);
            *ratio = intersection / (candidate.area + vector.area[lane] - intersection);
        }
        if ratios.iter().fold(false, |any, ratio| any | (*ratio > threshold)) {
            return true;
        }
    }
    false
}

/// A monotonic map from coordinates to strips.
struct Partition {
    origin: f32,
    strips_per_unit: f32,
    strip_count: usize,
}

impl Partition {
    /// Strips are at least as wide as the mean box, so that a box is in at most three on average.
    fn new(boxes: impl Iterator<Item = BoundingBox<f32>>, max_strip_count: usize) -> Partition {
        let (mut min, mut max, mut total_width, mut count) = (f32::INFINITY, f32::NEG_INFINITY, 0.0, 0.0);
        for rectangle in boxes.take_while(|_| max_strip_count > 1).filter(|rectangle| rectangle.area > 0.0) {
            (min, max) = (min.min(rectangle.min[0]), max.max(rectangle.max[0]));
            (total_width, count) = (total_width + f64::from(rectangle.max[0] - rectangle.min[0]), count + 1.0);
        }
        let strip_count = ((f64::from(max - min) * count / total_width) as usize).min(max_strip_count).max(1);
        Partition { origin: min, strips_per_unit: strip_count as f32 / (max - min), strip_count }
    }

    fn get_strips(&self, rectangle: &BoundingBox<f32>) -> RangeInclusive<usize> {
        let get_strip = |x: f32| (((x - self.origin) * self.strips_per_unit) as usize).min(self.strip_count - 1);
        let first = get_strip(rectangle.min[0]);
        first..=get_strip(rectangle.max[0]).max(first)
    }
}

/// The indices of the boxes that one class keeps, best first.
fn select_boxes(boxes: &[[u8; 16]], scores: &[u8], centered: bool, limits: &NmsParameters) -> Vec<usize> {
    let passes = |score: &[u8; 4]| {
        limits.score_threshold.is_nan() || f64::from(f32::from_le_bytes(*score)) > limits.score_threshold
    };
    let mut keys = vec![0; boxes.len()];
    Encoder::<u32>::new(DType::F32, true).encode_keys(scores, 0, 1, &mut keys);
    let passing = scores.as_chunks().0.iter().enumerate().filter(|(_, score)| passes(score));
    let mut candidates: Vec<u64> = passing.map(|(index, _)| keys[index].with_index(index)).collect();

    let read_box = |entry: &u64| BoundingBox::from_bytes(&boxes[u32::split_entry(*entry).1], centered);
    let max_count = limits.max_boxes_per_class.min(candidates.len());
    let partition = Partition::new(candidates.iter().map(read_box), max_count / MIN_BOXES_PER_STRIP);
    let (mut strips, mut selected) = (vec![Strip::default(); partition.strip_count], Vec::new());
    // A low `limits.count` is reached early, so candidates are sorted in batches of doubling length.
    let (mut unsorted, mut batch_len) = (&mut candidates[..], 2 * max_count);
    while selected.len() < max_count && !unsorted.is_empty() {
        if batch_len < unsorted.len() {
            unsorted.select_nth_unstable(batch_len);
        }
        let batch = unsorted.split_off_mut(..batch_len.min(unsorted.len())).unwrap_or_default();
        batch.sort_unstable();
        batch_len *= 2;
        for entry in &*batch {
            let candidate = read_box(entry);
            // A box with no area neither suppresses nor is suppressed.
            if candidate.area > 0.0 {
                let strips = &mut strips[partition.get_strips(&candidate)];
                if is_suppressed(strips, &candidate, limits.iou_threshold) {
                    continue;
                }
                strips.iter_mut().for_each(|strip| strip.push(&candidate));
            }
            selected.push(u32::split_entry(*entry).1);
            if selected.len() == max_count {
                break;
            }
        }
    }
    selected
}

pub fn non_max_suppression(
    team: &mut ThreadTeam,
    boxes: &Tensor,
    scores: &Tensor,
    centered: bool,
    parameters: &NmsParameters,
) -> Result<Tensor<'static>> {
    if !(0.0..=1.0).contains(&parameters.iou_threshold) {
        return Err(Error::new_failed(format!(
            "the IoU threshold must be from 0 to 1, but is {}",
            parameters.iou_threshold
        )));
    }
    let AxisSplit { outer_count: list_count, extent: box_count, .. } = AxisSplit::from_shape(scores.shape(), 2);
    if list_count > 0 && u32::try_from(box_count).is_err() {
        return Err(Error::new_failed(format!("the box count is {box_count}, but the limit is {}", u32::MAX)));
    }
    let (class_count, boxes, scores) = (scores.shape()[1], boxes.bytes().as_chunks().0, scores.bytes());
    let (mut list_count, lists_per_task) =
        (vec![Vec::new(); list_count], get_items_per_task(list_count, box_count.saturating_mul(16)));
    run_tasks(team, list_count.chunks_mut(lists_per_task).enumerate(), |(task_index, list_count)| {
        for (selected, list_index) in list_count.iter_mut().zip(task_index * lists_per_task..) {
            let boxes = &boxes[list_index / class_count * box_count..][..box_count];
            *selected =
                select_boxes(boxes, &scores[4 * list_index * box_count..][..4 * box_count], centered, parameters);
        }
    });
    let rows = list_count.iter().enumerate().flat_map(|(list_index, selected)| {
        selected.iter().map(move |&box_index| [list_index / class_count, list_index % class_count, box_index])
    });
    collect_tensor(DType::I64, &[list_count.iter().map(Vec::len).sum(), 3], rows.flatten().map(to_i64_scalar))
}
