//! Convolution and softmax through the C API of oneDNN 2 and 3. The library caches the primitives that it makes.

mod api;

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};

use super::{Adapter, to_f32_pointer};
pub use api::Api;
use api::{Destroy, Dims, Handle, Status, VersionedApi};

const CPU: c_int = 1;
const IN_ORDER: u32 = 1;
const FLOAT32: c_int = 3;
const INFERENCE: c_int = 96;
const DIRECT_CONVOLUTION: c_int = 1;
const ACCURATE_SOFTMAX: c_int = 0x30000;
const QUERY_ARGUMENT: c_int = 255;
const ANY_TAG: c_int = 1;
const ALLOCATE: Handle = ptr::without_provenance_mut(usize::MAX);
const SOURCE: c_int = 1;
const DESTINATION: c_int = 17;
const WEIGHTS: c_int = 33;
const NONE: Handle = null_mut();
/// In version 2, descriptors are structs that the caller holds. The largest here, a convolution's, has under 6 kB.
const DESCRIPTOR_WORDS: usize = 1024;

pub struct Convolution(pub Api);
pub struct Softmax(pub Api);

impl Adapter for Convolution {
    unsafe fn call_routine(&self, arguments: &[i64]) -> Option<()> {
        let [x, w, y, batch, channels, filters, groups, ref axes @ ..] = *arguments else { return None };
        let [extents, kernel_shape, output_extents, strides, dilations, pads_begin, pads_end] =
            std::array::from_fn(|field| axes.as_chunks::<7>().0.iter().map(|axis| axis[field]).collect::<Vec<_>>());
        let per_group = [groups, filters / groups, channels / groups];
        let weights = [&per_group[usize::from(groups == 1)..], &kernel_shape].concat();
        let [image, result] =
            [[&[batch, channels], &extents[..]].concat(), [&[batch, filters], &output_extents[..]].concat()];
        if image.contains(&0) || result.contains(&0) {
            // SAFETY: the result has this shape.
            unsafe { to_f32_pointer(y).write_bytes(0, result.iter().product::<i64>() as usize) };
            return Some(());
        }
        // oneDNN expresses dilation as the gap between kernel elements.
        let gaps: Vec<i64> = dilations.iter().map(|dilation| dilation - 1).collect();
        let [strides, gaps, pads_begin, pads_end] =
            [to_dims(&strides)?, to_dims(&gaps)?, to_dims(&pads_begin)?, to_dims(&pads_end)?];
        let mut scope = CallScope::new(&self.0)?;
        let [source_desc, weights_desc, destination_desc] = [
            scope.create_any_layout_desc(&image)?,
            scope.create_any_layout_desc(&weights)?,
            scope.create_any_layout_desc(&result)?,
        ];
        let (engine, kind, algorithm) = (scope.engine, INFERENCE, DIRECT_CONVOLUTION);
        // SAFETY: the descriptors are alive, and the caller guarantees that the tensors have these shapes.
        unsafe {
            let primitive_desc = match &self.0.versioned {
                VersionedApi::Version2(api) => scope.create_primitive_desc_v2(api, |out| {
                    (api.init_convolution_desc)(
                        out,
                        kind,
                        algorithm,
                        source_desc,
                        weights_desc,
                        NONE,
                        destination_desc,
                        &strides,
                        &gaps,
                        &pads_begin,
                        &pads_end,
                    )
                }),
                VersionedApi::Version3(api) => scope.create_primitive_desc(|out| {
                    (api.create_convolution_desc)(
                        out,
                        engine,
                        kind,
                        algorithm,
                        source_desc,
                        weights_desc,
                        NONE,
                        destination_desc,
                        &strides,
                        &gaps,
                        &pads_begin,
                        &pads_end,
                        NONE,
                    )
                }),
            };
            scope.execute_with_reorders(primitive_desc?, &[(SOURCE, &image, x), (WEIGHTS, &weights, w)], (&result, y))
        }
    }
}

impl Adapter for Softmax {
    unsafe fn call_routine(&self, arguments: &[i64]) -> Option<()> {
        let [x, y, outer_count, axis_extent, inner_count] = *arguments else { return None };
        let shape = &[outer_count, axis_extent, inner_count][..if inner_count == 1 { 2 } else { 3 }];
        if shape.contains(&0) {
            return Some(());
        }
        let mut scope = CallScope::new(&self.0)?;
        let (engine, layout) = (scope.engine, scope.create_row_major_desc(shape)?);
        // SAFETY: the descriptor is alive, and the caller guarantees that the tensors have this shape.
        unsafe {
            let primitive_desc = match &self.0.versioned {
                VersionedApi::Version2(api) => {
                    scope.create_primitive_desc_v2(api, |out| (api.init_softmax_desc)(out, INFERENCE, layout, 1))
                }
                VersionedApi::Version3(api) => scope.create_primitive_desc(|out| {
                    (api.create_softmax_desc)(out, engine, INFERENCE, ACCURATE_SOFTMAX, layout, layout, 1, NONE)
                }),
            };
            scope.execute_with_reorders(primitive_desc?, &[(SOURCE, shape, x)], (shape, y))
        }
    }
}

fn to_dims(values: &[i64]) -> Option<Dims> {
    let mut dims = Dims::default();
    dims.get_mut(..values.len())?.copy_from_slice(values);
    Some(dims)
}

fn check_status(status: Status) -> Option<()> {
    (status == 0).then_some(())
}

/// Owns the oneDNN objects of one call, and destroys them when dropped.
struct CallScope<'a> {
    api: &'a Api,
    engine: Handle,
    stream: Handle,
    objects: Vec<(Handle, Destroy)>,
    structs: Vec<Vec<u64>>,
}

/// A memory object, and its descriptor.
#[derive(Clone, Copy)]
struct Memory {
    handle: Handle,
    layout: Handle,
}

impl<'a> CallScope<'a> {
    fn new(api: &'a Api) -> Option<CallScope<'a>> {
        let mut scope = CallScope { api, engine: NONE, stream: NONE, objects: Vec::new(), structs: Vec::new() };
        let common = &api.common;
        // SAFETY: `out` points to storage for the handle.
        let engine =
            scope.create_object(common.destroy_engine, |out| unsafe { (common.create_engine)(out, CPU, 0) })?;
        // SAFETY: likewise, and the engine is alive.
        scope.stream = scope
            .create_object(common.destroy_stream, |out| unsafe { (common.create_stream)(out, engine, IN_ORDER) })?;
        scope.engine = engine;
        Some(scope)
    }

    fn create_object(&mut self, destroy: Destroy, create: impl FnOnce(*mut Handle) -> Status) -> Option<Handle> {
        let mut handle = NONE;
        check_status(create(&mut handle))?;
        self.objects.push((handle, destroy));
        Some(handle)
    }

    fn fill_struct(&mut self, fill: impl FnOnce(*mut c_void) -> Status) -> Option<Handle> {
        let mut words = vec![0; DESCRIPTOR_WORDS];
        let address = words.as_mut_ptr().cast();
        self.structs.push(words);
        check_status(fill(address)).map(|()| address)
    }

    /// Uses strides, since the versions number the row-major format tags differently.
    fn create_row_major_desc(&mut self, shape: &[i64]) -> Option<Handle> {
        let strides: Vec<i64> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        let (rank, shape, strides) = (shape.len() as c_int, &to_dims(shape)?, &to_dims(&strides)?);
        // SAFETY: `out` is large enough for each result.
        unsafe {
            match &self.api.versioned {
                VersionedApi::Version2(api) => {
                    self.fill_struct(|out| (api.init_strided_desc)(out, rank, shape, FLOAT32, strides))
                }
                VersionedApi::Version3(api) => self.create_object(api.destroy_memory_desc, |out| {
                    (api.create_strided_desc)(out, rank, shape, FLOAT32, strides)
                }),
            }
        }
    }

    /// Lets the primitive choose the layout.
    fn create_any_layout_desc(&mut self, shape: &[i64]) -> Option<Handle> {
        let (rank, shape) = (shape.len() as c_int, &to_dims(shape)?);
        // SAFETY: `out` is large enough for each result.
        unsafe {
            match &self.api.versioned {
                VersionedApi::Version2(api) => {
                    self.fill_struct(|out| (api.init_tagged_desc)(out, rank, shape, FLOAT32, ANY_TAG))
                }
                VersionedApi::Version3(api) => self.create_object(api.destroy_memory_desc, |out| {
                    (api.create_tagged_desc)(out, rank, shape, FLOAT32, ANY_TAG)
                }),
            }
        }
    }

    fn create_primitive_desc(&mut self, create: impl FnOnce(*mut Handle) -> Status) -> Option<Handle> {
        self.create_object(self.api.common.destroy_primitive_desc, create)
    }

    fn create_primitive_desc_v2(
        &mut self,
        api: &api::Version2,
        fill: impl FnOnce(*mut c_void) -> Status,
    ) -> Option<Handle> {
        let (operation, engine) = (self.fill_struct(fill)?, self.engine);
        // SAFETY: the operation's descriptor and the engine are alive.
        self.create_primitive_desc(|out| unsafe { (api.create_primitive_desc)(out, operation, NONE, engine, NONE) })
    }

    /// Runs `primitive_desc` on row-major tensors, reordering those for which it prefers another layout.
    ///
    /// # Safety
    /// The addresses point to tensors of these shapes, which match `primitive_desc`.
    unsafe fn execute_with_reorders(
        &mut self,
        primitive_desc: Handle,
        inputs: &[(c_int, &[i64], i64)],
        output: (&[i64], i64),
    ) -> Option<()> {
        let mut arguments = Vec::new();
        for &(role, shape, address) in inputs {
            let [user_memory, preferred] = self.create_memory_pair(primitive_desc, role, shape, address)?;
            self.reorder_memory(user_memory, preferred)?;
            arguments.push((role, preferred));
        }
        let [user_memory, preferred] = self.create_memory_pair(primitive_desc, DESTINATION, output.0, output.1)?;
        arguments.push((DESTINATION, preferred));
        self.execute_primitive(primitive_desc, &arguments)?;
        self.reorder_memory(preferred, user_memory)
    }

    /// Returns the user's memory, and memory in the layout that `primitive_desc` prefers, which may be the same.
    fn create_memory_pair(
        &mut self,
        primitive_desc: Handle,
        role: c_int,
        shape: &[i64],
        address: i64,
    ) -> Option<[Memory; 2]> {
        let (common, engine, row_major) = (&self.api.common, self.engine, self.create_row_major_desc(shape)?);
        // SAFETY: the descriptors and the engine are alive, and no element is accessed yet.
        unsafe {
            let mut memory = |layout, data| {
                let handle =
                    self.create_object(common.destroy_memory, |out| (common.create_memory)(out, layout, engine, data))?;
                Some(Memory { handle, layout })
            };
            let user_memory = memory(row_major, to_f32_pointer(address).cast())?;
            let preferred = (common.query_memory_desc)(primitive_desc, QUERY_ARGUMENT, role);
            Some([
                user_memory,
                if (common.are_memory_descs_equal)(row_major, preferred) != 0 {
                    user_memory
                } else {
                    memory(preferred, ALLOCATE)?
                },
            ])
        }
    }

    fn reorder_memory(&mut self, source: Memory, destination: Memory) -> Option<()> {
        if source.handle == destination.handle {
            return Some(());
        }
        let (reorder, engine) = (self.api.common.create_reorder_desc, self.engine);
        // SAFETY: the descriptors and the engine are alive.
        let primitive_desc = self.create_primitive_desc(|out| unsafe {
            reorder(out, source.layout, engine, destination.layout, engine, NONE)
        })?;
        self.execute_primitive(primitive_desc, &[(SOURCE, source), (DESTINATION, destination)])
    }

    fn execute_primitive(&mut self, primitive_desc: Handle, arguments: &[(c_int, Memory)]) -> Option<()> {
        let common = &self.api.common;
        let arguments: Vec<_> =
            arguments.iter().map(|&(role, memory)| api::Argument { role, memory: memory.handle }).collect();
        // SAFETY: the descriptor and memories are alive, and the caller of `execute_with_reorders` guarantees their
        // data.
        unsafe {
            let primitive =
                self.create_object(common.destroy_primitive, |out| (common.create_primitive)(out, primitive_desc))?;
            check_status((common.execute)(primitive, self.stream, arguments.len() as c_int, arguments.as_ptr()))?;
            check_status((common.wait)(self.stream))
        }
    }
}

impl Drop for CallScope<'_> {
    fn drop(&mut self) {
        for (handle, destroy) in self.objects.drain(..).rev() {
            // SAFETY: each object is destroyed once, before those that it was made from.
            unsafe { destroy(handle) };
        }
    }
}
