mod growable;

use std::alloc::{self, Layout};
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use growable::GrowableView;
pub use growable::StridedView;
use half::{bf16, f16};
use smallvec::SmallVec;
use tilery_base::abi::ALIGNMENT;
use tilery_base::{DType, MAX_TENSOR_BYTES, Scalar};

use crate::cuda::{Context, DeviceMemory, Stream};
use crate::os::{Pages, make_out_of_memory_error};
use crate::{Device, Error, Result};

pub(crate) type Shape = SmallVec<usize, 6>;

/// A row-major array that borrows its elements, or shares them with its clones.
///
/// The elements may be on a GPU. Then [`Tensor::bytes`], [`Tensor::get_element`] and [`Tensor::iter_elements`] panic, and
/// [`Tensor::to_device`] copies them to the host.
#[derive(Clone)]
pub struct Tensor<'a> {
    dtype: DType,
    shape: Shape,
    data: Data<'a>,
}

#[derive(Clone)]
enum Data<'a> {
    Borrowed(&'a [u8]),
    Shared(Arc<Storage>),
    Device(DeviceMemory),
    Growable(Arc<GrowableView>),
    /// The whole capacity of a growing tensor. Part of it is uninitialized, so only its address is ever exposed.
    Reserved(Arc<Storage>),
}

/// A Rust type that tensors can hold. Booleans are read and written as bytes.
pub trait Element: bytemuck::Pod {
    const DTYPE: DType;
}

macro_rules! impl_element {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

impl_element!(i8 => I8, i16 => I16, i32 => I32, i64 => I64, u8 => U8, u16 => U16, u32 => U32, u64 => U64);
impl_element!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64);

/// The byte size of a tensor of `dtype` and `shape`, or an error if it exceeds [`MAX_TENSOR_BYTES`].
pub fn compute_byte_count(dtype: DType, shape: &[usize]) -> Result<usize> {
    let bytes = shape.iter().fold(dtype.byte_width(), |bytes, &extent| bytes.saturating_mul(extent));
    if bytes > MAX_TENSOR_BYTES || shape.iter().any(|&extent| i64::try_from(extent).is_err()) {
        let limit = MAX_TENSOR_BYTES >> 30;
        return Err(Error::new_failed(format!("a {dtype} tensor of shape {shape:?} is past the limit of {limit} GiB")));
    }
    Ok(bytes)
}

impl<'a> Tensor<'a> {
    /// Borrows little-endian elements, at any alignment.
    pub fn from_bytes(dtype: DType, shape: &[usize], bytes: &'a [u8]) -> Result<Tensor<'a>> {
        Tensor::new(dtype, shape.into(), Data::Borrowed(bytes))
    }

    pub fn from_slice<T: Element>(shape: &[usize], elements: &'a [T]) -> Result<Tensor<'a>> {
        Tensor::from_bytes(T::DTYPE, shape, bytemuck::cast_slice(elements))
    }

    pub fn from_device_memory(dtype: DType, shape: &[usize], memory: DeviceMemory) -> Result<Tensor<'static>> {
        Tensor::new(dtype, shape.into(), Data::Device(memory))
    }

    fn new(dtype: DType, shape: Shape, data: Data<'a>) -> Result<Tensor<'a>> {
        let tensor = Tensor { dtype, shape, data };
        let actual_bytes = match tensor.as_device_memory() {
            Some(memory) => memory.len(),
            None => tensor.try_bytes()?.len(),
        };
        let expected_bytes = compute_byte_count(dtype, &tensor.shape)?;
        if expected_bytes != actual_bytes {
            return Err(Error::new_invalid_argument(format!(
                "{tensor:?} takes {expected_bytes} bytes, but {actual_bytes} were given"
            )));
        }
        Ok(tensor)
    }

    /// Allocates a zeroed tensor and passes its bytes to `fill`.
    pub fn from_initializer(dtype: DType, shape: &[usize], fill: impl FnOnce(&mut [u8])) -> Result<Tensor<'static>> {
        // SAFETY: every byte is written below.
        let (tensor, start) = unsafe { Tensor::new_uninitialized(dtype, shape.into())? };
        let len = compute_byte_count(dtype, shape)?;
        // SAFETY: the tensor owns `len` bytes at `start`, and has no other reference.
        fill(unsafe {
            start.write_bytes(0, len);
            std::slice::from_raw_parts_mut(start, len)
        });
        Ok(tensor)
    }

    pub fn from_scalar(value: Scalar) -> Tensor<'static> {
        Tensor::from_initializer(value.dtype(), &[], |bytes| value.write_element(bytes, 0))
            .expect("there is memory for one element")
    }

    /// Returns an uninitialized tensor and the address of its elements.
    ///
    /// # Safety
    /// All elements must be written before any is read.
    pub(crate) unsafe fn new_uninitialized(dtype: DType, shape: Shape) -> Result<(Tensor<'static>, *mut u8)> {
        let storage = Storage::new(compute_byte_count(dtype, &shape)?)?;
        let start = storage.start.as_ptr();
        Ok((Tensor { dtype, shape, data: Data::Shared(Arc::new(storage)) }, start))
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub fn count_elements(&self) -> usize {
        self.shape.iter().fold(1, |count, extent| count.saturating_mul(*extent))
    }

    pub fn byte_len(&self) -> usize {
        self.count_elements() * self.dtype.byte_width()
    }

    pub fn device(&self) -> Device {
        self.as_device_memory().map_or(Device::Cpu, DeviceMemory::device)
    }

    pub fn as_device_memory(&self) -> Option<&DeviceMemory> {
        if let Data::Device(memory) = &self.data { Some(memory) } else { None }
    }

    /// The tensor itself if it is on `device`, and otherwise a copy there.
    pub fn to_device(&self, device: Device) -> Result<Tensor<'a>> {
        match (self.as_device_memory(), device) {
            _ if self.device() == device => Ok(self.clone()),
            (Some(memory), _) => {
                let mut copy = Tensor::from_initializer(self.dtype, &self.shape, |_| ())?;
                Stream::new_after_default_stream(memory.get_context())?
                    .copy_device_to_host([(copy.bytes_mut().expect("a new tensor is not shared"), memory)])?;
                copy.to_device(device)
            }
            (None, Device::Cuda(ordinal)) => {
                let mut stream = Stream::new(Context::get_or_create(ordinal)?)?;
                let memory = stream.upload(self.try_bytes()?)?;
                stream.synchronize().and_then(|()| Tensor::from_device_memory(self.dtype, &self.shape, memory))
            }
            (None, Device::Cpu) => unreachable!("the tensor is already on the host"),
        }
    }

    /// Whether this tensor is the only reference to its elements.
    pub(crate) fn is_exclusive(&self) -> bool {
        match &self.data {
            Data::Borrowed(_) | Data::Growable(_) | Data::Reserved(_) => false,
            Data::Shared(storage) => Arc::strong_count(storage) == 1,
            Data::Device(memory) => memory.is_exclusive(),
        }
    }

    pub(crate) fn has_same_memory(&self, other: &Tensor) -> bool {
        let start = |tensor: &Tensor| {
            tensor.as_device_memory().map_or_else(|| tensor.bytes().as_ptr() as u64, DeviceMemory::address)
        };
        (self.device(), start(self), self.byte_len()) == (other.device(), start(other), other.byte_len())
    }

    /// Panics where [`Tensor::try_bytes`] fails.
    pub fn bytes(&self) -> &[u8] {
        self.try_bytes().unwrap_or_else(|error| panic!("{error}"))
    }

    /// The elements. Fails on a GPU, and if there is no memory for the copy of a [strided](Tensor::strided) tensor.
    pub fn try_bytes(&self) -> Result<&[u8]> {
        let storage = match &self.data {
            Data::Borrowed(bytes) => return Ok(bytes),
            Data::Shared(storage) => storage,
            Data::Growable(growing) => growing.get_contiguous_storage(self)?,
            Data::Reserved(_) => return Err(Error::new_internal("the host reads the unused capacity of a KV cache")),
            Data::Device(memory) => {
                let message = format!("{self:?} is on {}, where the host cannot read it", memory.device());
                return Err(
                    Error::new_invalid_argument(message).with_help("copy it to the host with `to_device(Device::Cpu)`")
                );
            }
        };
        // SAFETY: the storage owns this range, and it was initialized before the tensor was returned.
        Ok(unsafe { std::slice::from_raw_parts(storage.start.as_ptr(), storage.len) })
    }

    /// The address at which a CPU kernel reads the elements.
    pub(crate) fn get_host_pointer(&self) -> Result<*const u8> {
        match &self.data {
            Data::Reserved(storage) => Ok(storage.start.as_ptr()),
            _ => self.try_bytes().map(<[u8]>::as_ptr),
        }
    }

    /// The elements, if this tensor is their only holder, as it is after [`Tensor::into_owned`]. Also `None` if there is
    /// no memory for the copy of a [strided](Tensor::strided) tensor.
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        if let Data::Growable(_) = self.data {
            self.data = self.to_contiguous_data().ok()?;
        }
        let Data::Shared(storage) = &mut self.data else { return None };
        // SAFETY: as in `bytes`, and no other tensor shares the storage.
        Arc::get_mut(storage).map(|own| unsafe { std::slice::from_raw_parts_mut(own.start.as_ptr(), own.len) })
    }

    /// The element at flat `index`, in row-major order.
    pub fn get_element(&self, index: usize) -> Scalar {
        Scalar::read_element(self.dtype, self.bytes(), index)
    }

    pub fn iter_elements(&self) -> impl ExactSizeIterator<Item = Scalar> {
        (0..self.count_elements()).map(|index| self.get_element(index))
    }

    /// Fails on another type, on a GPU, or on borrowed bytes that are not aligned for it.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let elements = bytemuck::try_cast_slice(self.try_bytes()?).ok().filter(|_| T::DTYPE == self.dtype);
        elements.ok_or_else(|| Error::new_invalid_argument(format!("cannot view {self:?} as aligned {}", T::DTYPE)))
    }

    /// The same bytes as a tensor of another type or shape.
    pub fn view(&self, dtype: DType, shape: &[usize]) -> Result<Tensor<'a>> {
        Tensor::new(dtype, shape.into(), self.to_contiguous_data()?)
    }

    fn to_contiguous_data(&self) -> Result<Data<'a>> {
        Ok(match &self.data {
            Data::Growable(growable) => Data::Shared(Arc::clone(growable.get_contiguous_storage(self)?)),
            contiguous => contiguous.clone(),
        })
    }

    /// A tensor whose elements nothing else can change. It copies them only if it must.
    pub fn into_owned(self) -> Result<Tensor<'static>> {
        match self.data {
            Data::Shared(storage) if Arc::strong_count(&storage) == 1 => {
                Ok(Tensor { dtype: self.dtype, shape: self.shape, data: Data::Shared(storage) })
            }
            Data::Device(mut memory) => {
                if !memory.is_exclusive() {
                    let mut stream = Stream::new_after_default_stream(memory.get_context())?;
                    let copy = stream.clone_memory(&memory)?;
                    stream.synchronize()?;
                    memory = copy;
                }
                Tensor::from_device_memory(self.dtype, &self.shape, memory)
            }
            Data::Growable(growable) => {
                let data = Data::Growable(Arc::new(growable.clone_without_copy_cache()));
                Ok(Tensor { dtype: self.dtype, shape: self.shape, data })
            }
            _ => {
                let source = self.try_bytes()?;
                Tensor::from_initializer(self.dtype, &self.shape, |bytes| bytes.copy_from_slice(source))
            }
        }
    }
}

impl PartialEq for Tensor<'_> {
    /// Compares bits, or on a GPU addresses.
    fn eq(&self, other: &Self) -> bool {
        let are_on_host = self.device() == Device::Cpu && other.device() == Device::Cpu;
        let has_same_elements =
            || if are_on_host { self.bytes() == other.bytes() } else { self.has_same_memory(other) };
        self.dtype == other.dtype && self.shape == other.shape && has_same_elements()
    }
}

impl fmt::Debug for Tensor<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())
    }
}

/// Aligned memory.
struct Storage {
    start: NonNull<u8>,
    len: usize,
    /// The mapping that backs the memory, or `None` for a heap allocation.
    pages: Option<Pages>,
}

// SAFETY: the storage owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Storage {}
// SAFETY: as above.
unsafe impl Sync for Storage {}

impl Storage {
    /// Below this size the heap reuses recently freed memory. Above it, the heap would also map new pages.
    const MIN_MAPPED_BYTES: usize = 32 << 20;

    fn new(len: usize) -> Result<Storage> {
        if len >= Storage::MIN_MAPPED_BYTES {
            let mut pages = Pages::new(len)?;
            return Ok(Storage { start: NonNull::from(&mut *pages).cast(), len, pages: Some(pages) });
        }
        // SAFETY: the layout is never empty.
        let start = NonNull::new(unsafe { alloc::alloc(Storage::compute_layout(len)) })
            .ok_or_else(|| make_out_of_memory_error(len))?;
        Ok(Storage { start, len, pages: None })
    }

    fn compute_layout(len: usize) -> Layout {
        // The heap's fast path gives only its usual alignment, and a small tensor gains nothing from more.
        let alignment = if len < 1024 { 16 } else { ALIGNMENT };
        Layout::from_size_align(len.max(16), alignment).expect("the size is below the limit")
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        if self.pages.is_none() {
            // SAFETY: `new` allocated this with the same layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), Storage::compute_layout(self.len)) };
        }
    }
}
