//! Lays out the constants that a run reads, and prepacks them with minimal peak memory.

use std::ops::Range;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilery_base::abi::ALIGNMENT;
use tilery_ir::te::{Source, Tensor};
use tilery_runtime::os::Pages;
use tilery_runtime::{Buffer, Error, ErrorKind, MAX_TENSOR_BYTES, Result, compute_byte_count};

use crate::Kernel;

/// A source weight of the model, or a constant computed from others.
#[derive(Serialize, Deserialize)]
struct WeightEntry {
    len: usize,
    is_source: bool,
    /// Its offset in the program's weights, if a run reads it.
    offset: Option<usize>,
}

/// Tensors with the same bytes share one entry, whatever their shapes.
#[derive(PartialEq, Eq, Hash)]
enum WeightKey {
    Source { address: usize, len: usize },
    Computed(Tensor),
}

#[derive(Default)]
pub struct WeightLayout {
    entries: Vec<WeightEntry>,
    /// The bytes of the entries that are source weights, in order.
    source_weights: Vec<Bytes>,
    entry_indices: FxHashMap<WeightKey, usize>,
    total_bytes: usize,
}

impl WeightLayout {
    /// Returns the byte range of `tensor`, a constant or the output of a constant kernel, in the program's weights.
    pub fn allocate_weight(&mut self, tensor: &Tensor) -> Result<Range<usize>> {
        let index = self.get_or_insert_entry(tensor)?;
        let entry = &mut self.entries[index];
        let offset = *entry.offset.get_or_insert(self.total_bytes);
        self.total_bytes = self.total_bytes.max((offset + entry.len).next_multiple_of(ALIGNMENT));
        if self.total_bytes > MAX_TENSOR_BYTES {
            let message = format!("the model's constants exceed the limit of {} GiB", MAX_TENSOR_BYTES >> 30);
            return Err(Error::new(ErrorKind::InvalidModel, message));
        }
        Ok(offset..offset + entry.len)
    }

    fn get_or_insert_entry(&mut self, tensor: &Tensor) -> Result<usize> {
        let (key, source_weight) = match tensor.source() {
            Source::Constant(data) => {
                (WeightKey::Source { address: data.as_ptr().addr(), len: data.len() }, Some(data))
            }
            _ => (WeightKey::Computed(tensor.clone()), None),
        };
        if let Some(&index) = self.entry_indices.get(&key) {
            return Ok(index);
        }
        let shape: Option<Vec<usize>> =
            tensor.shape().iter().map(|extent| extent.as_const()?.try_into().ok()).collect();
        let shape = shape.ok_or_else(|| Error::new_internal(format!("the constant {tensor:?} has no static shape")))?;
        let len = compute_byte_count(tensor.dtype(), &shape).map_err(|error| error.with_context(tensor.name()))?;
        self.entries.push(WeightEntry { len, is_source: source_weight.is_some(), offset: None });
        self.source_weights.extend(source_weight.cloned());
        self.entry_indices.insert(key, self.entries.len() - 1);
        Ok(self.entries.len() - 1)
    }

    pub fn into_prepack_plan(mut self, kernels: &[Kernel]) -> Result<(PrepackPlan, Vec<Bytes>)> {
        let mut steps = Vec::new();
        for kernel in kernels {
            let mut get_entries = |tensors: &[Tensor]| {
                tensors.iter().map(|tensor| self.get_or_insert_entry(tensor)).collect::<Result<Vec<_>>>()
            };
            steps.push(PrepackStep { inputs: get_entries(&kernel.inputs)?, outputs: get_entries(&kernel.outputs)? });
        }
        Ok((PrepackPlan { entries: self.entries, steps, total_bytes: self.total_bytes }, self.source_weights))
    }
}

/// The plan that computes a program's packed weights from the model's source weights.
#[derive(Serialize, Deserialize)]
pub struct PrepackPlan {
    entries: Vec<WeightEntry>,
    steps: Vec<PrepackStep>,
    total_bytes: usize,
}

/// One of the plan's constant kernels.
#[derive(Serialize, Deserialize)]
struct PrepackStep {
    inputs: Vec<usize>,
    outputs: Vec<usize>,
}

/// The callbacks that executing a prepacking plan requires.
pub struct PrepackContext<'a> {
    /// Calls the constant kernel with this index.
    pub run: &'a dyn Fn(usize, &mut [Buffer]) -> Result<()>,
    /// Copies a source weight, which is not used afterwards.
    pub copy: &'a dyn Fn(&[u8], &mut [u8]),
    /// Called for every other source weight after its last use.
    pub release: &'a dyn Fn(&[u8]),
}

/// The storage of an entry during prepacking.
#[derive(Default)]
enum EntryStorage<'a> {
    #[default]
    Unallocated,
    Source(Bytes),
    Packed(&'a mut [u8]),
    Temporary(Pages),
}

impl EntryStorage<'_> {
    fn as_read_buffer(&self) -> Buffer<'_> {
        Buffer::Read(match self {
            EntryStorage::Unallocated => unreachable!("kernels come after their inputs"),
            EntryStorage::Source(bytes) => bytes,
            EntryStorage::Packed(bytes) => bytes,
            EntryStorage::Temporary(pages) => pages,
        })
    }

    fn as_write_buffer(&mut self) -> Buffer<'_> {
        Buffer::Write(match self {
            EntryStorage::Unallocated | EntryStorage::Source(_) => unreachable!("outputs are allocated first"),
            EntryStorage::Packed(bytes) => bytes,
            EntryStorage::Temporary(pages) => pages,
        })
    }
}

impl PrepackPlan {
    pub fn prepack_weights(
        &self,
        source_weights: Vec<Bytes>,
        PrepackContext { run, copy, release }: &PrepackContext,
    ) -> Result<Bytes> {
        let mut weights = Pages::new(self.total_bytes)?;
        let mut storage = self.assign_storage(&mut weights);
        let source_entries = self.entries.iter().zip(&mut storage).filter(|(entry, _)| entry.is_source);
        for ((_, entry_storage), source_weight) in source_entries.zip(source_weights) {
            match entry_storage {
                EntryStorage::Packed(packed) => copy(&source_weight, packed),
                _ => *entry_storage = EntryStorage::Source(source_weight),
            }
        }
        let mut last_step = vec![0; storage.len()];
        for (step_index, step) in self.steps.iter().enumerate() {
            step.inputs.iter().chain(&step.outputs).for_each(|&entry| last_step[entry] = step_index);
        }
        for (step_index, step) in self.steps.iter().enumerate() {
            let mut outputs = Vec::new();
            for &entry in &step.outputs {
                outputs.push(match std::mem::take(&mut storage[entry]) {
                    EntryStorage::Unallocated => EntryStorage::Temporary(Pages::new(self.entries[entry].len)?),
                    entry_storage => entry_storage,
                });
            }
            let inputs = step.inputs.iter().map(|&entry| storage[entry].as_read_buffer());
            run(
                step_index,
                &mut inputs.chain(outputs.iter_mut().map(EntryStorage::as_write_buffer)).collect::<Vec<_>>(),
            )?;
            step.outputs.iter().zip(outputs).for_each(|(&entry, output)| storage[entry] = output);
            for &entry in step.inputs.iter().chain(&step.outputs).filter(|&&entry| last_step[entry] == step_index) {
                if let EntryStorage::Source(bytes) = std::mem::take(&mut storage[entry]) {
                    release(&bytes);
                }
            }
        }
        drop(storage);
        Ok(Bytes::from_owner(weights))
    }

    /// Assigns each entry that a run reads its range of `weights`.
    fn assign_storage<'a>(&self, mut weights: &'a mut [u8]) -> Vec<EntryStorage<'a>> {
        let mut storage: Vec<EntryStorage> = self.entries.iter().map(|_| EntryStorage::Unallocated).collect();
        // Entries with offsets are listed first, in the order of their offsets.
        for (entry, entry_storage) in self.entries.iter().zip(&mut storage).filter(|(entry, _)| entry.offset.is_some())
        {
            let part = weights.split_off_mut(..entry.len.next_multiple_of(ALIGNMENT)).expect("the total covers them");
            *entry_storage = EntryStorage::Packed(&mut part[..entry.len]);
        }
        storage
    }
}
