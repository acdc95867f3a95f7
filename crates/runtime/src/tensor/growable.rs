//! Tensors with reserved capacity along one axis, so that a KV cache is not copied for each token.
//!
//! All the lengths that a cache has had share one append-only buffer: only the longest may grow in place, and any other
//! is copied to a new buffer.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use super::{Data, Shape, Storage, Tensor, compute_byte_count};
use crate::{Error, Result};

/// Copying a smaller tensor takes negligible time.
const MIN_GROWABLE_BYTES: usize = 64 << 10;

struct AppendBuffer {
    storage: Arc<Storage>,
    axis: usize,
    /// The allocated extent of `axis`.
    capacity: usize,
    /// The extent of `axis` that is in use.
    used_extent: AtomicUsize,
}

/// The prefix of an append buffer that a tensor's shape covers.
pub(super) struct GrowableView {
    buffer: Arc<AppendBuffer>,
    /// A contiguous copy, created on first use.
    contiguous: OnceLock<Arc<Storage>>,
}

/// The address and strides of a growable tensor's elements, which are read-only.
pub struct StridedView {
    pub start: *const u8,
    /// In bytes, for each axis.
    pub strides: Vec<usize>,
}

impl GrowableView {
    /// Returns a view of the same buffer that does not share the contiguous copy.
    pub(super) fn clone_without_copy_cache(&self) -> GrowableView {
        GrowableView { buffer: Arc::clone(&self.buffer), contiguous: OnceLock::new() }
    }

    pub(super) fn get_contiguous_storage(&self, tensor: &Tensor) -> Result<&Arc<Storage>> {
        if let Some(storage) = self.contiguous.get() {
            return Ok(storage);
        }
        let (axis, storage) = (self.buffer.axis, Storage::new(tensor.byte_len())?);
        // SAFETY: the storage is new, and has the tensor's shape.
        unsafe { tensor.copy_into(&storage, axis, 0, tensor.shape[axis])? };
        Ok(self.contiguous.get_or_init(|| Arc::new(storage)))
    }
}

impl Tensor<'_> {
    /// Returns the layout of a tensor that is a view of a larger buffer, whose [`Tensor::bytes`] are therefore a copy.
    pub fn as_strided(&self) -> Option<StridedView> {
        let buffer = self.get_append_buffer()?;
        let buffer_shape = self.replace_extent(buffer.axis, buffer.capacity);
        let stride = |axis: usize| buffer_shape[axis + 1..].iter().product::<usize>() * self.dtype.byte_width();
        Some(StridedView {
            start: buffer.storage.start.as_ptr(),
            strides: (0..buffer_shape.len()).map(stride).collect(),
        })
    }

    /// This tensor followed by `new` along `axis`, and its whole capacity, of which kernels read only that prefix.
    ///
    /// Extra capacity is reserved only if this tensor is a model's output, since only an output can be fed back with
    /// its capacity.
    pub(crate) fn append(&self, new: &Tensor, axis: usize) -> Result<[Tensor<'static>; 2]> {
        let is_compatible = axis < self.shape.len() && new.shape.len() == self.shape.len() && new.dtype == self.dtype;
        if !is_compatible || self.replace_extent(axis, 0) != new.replace_extent(axis, 0) {
            return Err(Error::new_failed(format!("cannot concatenate {self:?} and {new:?} on axis {axis}")));
        }
        let (old_extent, new_extent) = (self.shape[axis], self.shape[axis].saturating_add(new.shape[axis]));
        let (dtype, shape) = (self.dtype, self.replace_extent(axis, new_extent));
        let may_grow =
            compute_byte_count(dtype, &shape)? >= MIN_GROWABLE_BYTES && !matches!(self.data, Data::Borrowed(_));
        let try_claim = |buffer: &&Arc<AppendBuffer>| {
            let claim = || {
                buffer
                    .used_extent
                    .compare_exchange(old_extent, new_extent, Ordering::Relaxed, Ordering::Relaxed)
                    .is_ok()
            };
            buffer.axis == axis && old_extent < new_extent && new_extent <= buffer.capacity && claim()
        };
        let buffer = match self.get_append_buffer().filter(try_claim) {
            Some(buffer) => Arc::clone(buffer),
            None => {
                let capacity = if may_grow { new_extent + new_extent.div_ceil(2) } else { new_extent };
                let storage = Arc::new(Storage::new(compute_byte_count(dtype, &self.replace_extent(axis, capacity))?)?);
                // SAFETY: the storage is new, and differs from this tensor only by its capacity.
                unsafe { self.copy_into(&storage, axis, 0, capacity)? };
                Arc::new(AppendBuffer { storage, axis, capacity, used_extent: new_extent.into() })
            }
        };
        // SAFETY: only this call has claimed these indices, and no tensor covers them yet.
        unsafe { new.copy_into(&buffer.storage, axis, old_extent, buffer.capacity)? };
        let (whole_shape, storage) = (self.replace_extent(axis, buffer.capacity), Arc::clone(&buffer.storage));
        let (data, whole_data) = match may_grow {
            true => (
                Data::Growable(Arc::new(GrowableView { buffer, contiguous: OnceLock::new() })),
                Data::Reserved(storage),
            ),
            false => (Data::Shared(Arc::clone(&storage)), Data::Shared(storage)),
        };
        Ok([Tensor { dtype, shape, data }, Tensor { dtype, shape: whole_shape, data: whole_data }])
    }

    fn get_append_buffer(&self) -> Option<&Arc<AppendBuffer>> {
        if let Data::Growable(growable) = &self.data { Some(&growable.buffer) } else { None }
    }

    fn replace_extent(&self, axis: usize, extent: usize) -> Shape {
        let mut shape = self.shape.clone();
        shape[axis] = extent;
        shape
    }

    /// Writes the elements to `storage`, starting at index `first` of `axis`.
    ///
    /// # Safety
    /// `storage` has this tensor's shape except for `capacity` along `axis`, and nothing else accesses those indices.
    unsafe fn copy_into(&self, storage: &Storage, axis: usize, first: usize, capacity: usize) -> Result<()> {
        if self.count_elements() == 0 {
            return Ok(());
        }
        let stride_bytes = self.shape[axis + 1..].iter().product::<usize>() * self.dtype.byte_width();
        let (start, pitch) = match self.get_append_buffer().filter(|buffer| buffer.axis == axis) {
            Some(buffer) => (buffer.storage.start.as_ptr().cast_const(), buffer.capacity),
            None => (self.try_bytes()?.as_ptr(), self.shape[axis]),
        };
        for row in 0..self.shape[..axis].iter().product() {
            // SAFETY: each range is within its row, of this tensor or of the storage.
            unsafe {
                let destination = storage.start.as_ptr().add((row * capacity + first) * stride_bytes);
                destination
                    .copy_from_nonoverlapping(start.add(row * pitch * stride_bytes), self.shape[axis] * stride_bytes);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tilery_base::DType;

    use super::*;

    const WIDTH: usize = MIN_GROWABLE_BYTES / 4;

    /// `[2, steps, WIDTH]`, in which each step has one value in the first row and the next in the second.
    fn build_sequence(values: &[u8]) -> Tensor<'static> {
        let bytes: Vec<u8> = (0..2).flat_map(|row| values.iter().flat_map(move |x| [x + row; WIDTH])).collect();
        Tensor::from_bytes(DType::U8, &[2, values.len(), WIDTH], &bytes).unwrap().into_owned().unwrap()
    }

    fn append_step(past: &Tensor, value: u8) -> Tensor<'static> {
        past.append(&build_sequence(&[value]), 1).unwrap()[0].clone()
    }

    #[test]
    fn append_grows_only_longest_view_in_place_and_preserves_values() {
        let start = |tensor: &Tensor| tensor.as_strided().unwrap().start;
        let prefix = append_step(&build_sequence(&[10, 20, 30]), 40);
        let (left, mut right) = (append_step(&prefix, 50), append_step(&prefix, 60));
        assert_eq!(start(&left), start(&prefix));
        assert_ne!(start(&right), start(&prefix));
        let past_capacity = [70, 80, 90].into_iter().fold(left.clone(), |past, value| append_step(&past, value));
        assert_eq!(past_capacity, build_sequence(&[10, 20, 30, 40, 50, 70, 80, 90]));
        assert_eq!(right, build_sequence(&[10, 20, 30, 40, 60]));

        let longer = append_step(&right, 70);
        right.bytes_mut().unwrap().fill(0);
        assert_eq!(longer, build_sequence(&[10, 20, 30, 40, 60, 70]));
        assert_eq!((prefix, left), (build_sequence(&[10, 20, 30, 40]), build_sequence(&[10, 20, 30, 40, 50])));
    }

    #[test]
    fn unused_capacity_is_never_a_slice() {
        let [present, whole] = build_sequence(&[10, 20, 30]).append(&build_sequence(&[40]), 1).unwrap();
        assert!(whole.shape()[1] > present.shape()[1]);
        assert_eq!(whole.get_host_pointer().unwrap(), present.as_strided().unwrap().start);
        assert!(whole.try_bytes().is_err() && whole.view(DType::I8, whole.shape()).is_err());
        assert!(whole.into_owned().is_err());
    }

    #[test]
    fn append_to_borrowed_tensor_returns_contiguous_tensor() {
        let past = build_sequence(&[10, 20, 30]);
        let result = append_step(&Tensor::from_bytes(DType::U8, past.shape(), past.bytes()).unwrap(), 40);
        assert!(result.as_strided().is_none());
        assert_eq!(result, build_sequence(&[10, 20, 30, 40]));
    }
}
