//! For tests and fuzzing: with `TILERY_VERIFY=1`, a model's kernels must pass the verifier.
//!
//! A kernel with dynamic dimensions may rely on constraints that its program checks, such as a KV cache's length being
//! within its capacity. One that cannot be proved for all sizes is proved for those of each launch on a CPU.

use std::sync::Arc;

use arc_swap::ArcSwap;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_ir::{Buffer, Func, Index, Prefetch, Stmt, Store, Var, verify_func};
use tilery_runtime::{Device, Error, Model, Result, RunOptions, Value};

use crate::background;
use crate::kernels::BuiltKernel;

fn is_enabled() -> bool {
    std::env::var_os("TILERY_VERIFY").is_some_and(|value| value == "1")
}

fn verify_kernel(func: &Func) -> Result<()> {
    verify_func(func)
        .map_err(|invalid| Error::new_internal(format!("kernel {} fails verification: {invalid}", func.name)))
}

pub fn verify_static_kernels<'a>(kernels: impl Iterator<Item = &'a BuiltKernel>) -> Result<()> {
    if !is_enabled() {
        return Ok(());
    }
    kernels.filter(|kernel| kernel.func.sizes.is_empty()).try_for_each(|kernel| verify_kernel(&kernel.func))
}

/// The kernels of a model that could not be proved for all sizes, by their object code.
#[derive(Default)]
pub struct LaunchVerifier(ArcSwap<FxHashMap<Vec<u8>, Func>>);

impl LaunchVerifier {
    pub fn add_kernels(&self, kernels: &[BuiltKernel]) {
        if !is_enabled() {
            return;
        }
        for kernel in
            kernels.iter().filter(|kernel| !kernel.func.sizes.is_empty() && verify_func(&kernel.func).is_err())
        {
            self.0.rcu(|unproved| {
                let mut unproved = FxHashMap::clone(unproved);
                unproved.insert(kernel.compiled.object.clone(), kernel.func.clone());
                unproved
            });
        }
    }

    /// Runs `variant`, then verifies its launches of unproved kernels.
    pub fn run_variant<'a>(
        &self,
        variant: &Model,
        inputs: &[(&str, Value)],
        options: &mut RunOptions<'a, '_>,
    ) -> Result<Vec<Value<'a>>> {
        if self.0.load().is_empty() || variant.device() != Device::Cpu || options.profile.is_some() {
            return variant.run_with(inputs, options);
        }
        let (mut records, destinations) = (Vec::new(), std::mem::take(&mut options.destinations));
        let (profile, should_stop) = (Some(&mut records), options.should_stop);
        let mut recording = RunOptions { destinations, should_stop, profile, ..RunOptions::default() };
        let outputs = variant.run_with(inputs, &mut recording);
        options.destinations = recording.destinations;

        let (program, unproved) = (variant.program(), Arc::clone(&self.0.load()));
        let launches: FxHashSet<(u32, Vec<i64>)> =
            records.into_iter().map(|record| (program.launches[record.launch].kernel, record.sizes)).collect();
        let find_func = |(kernel, sizes): (u32, Vec<i64>)| {
            Some((unproved.get(&program.kernels[kernel as usize].object)?.clone(), sizes))
        };
        let launches: Vec<(Func, Vec<i64>)> = launches.into_iter().filter_map(find_func).collect();
        background::run_on_compiler_pool(None, move |_| {
            launches.iter().try_for_each(|(func, sizes)| verify_kernel(&specialize_sizes(func, sizes)))
        })?;
        outputs
    }
}

/// `func` with these values for its size symbols.
fn specialize_sizes(func: &Func, sizes: &[i64]) -> Func {
    let get_size = |symbol: &Var| Some(Index::from(sizes[func.sizes.iter().position(|other| other == symbol)?]));
    let redeclare = |buffer: &Buffer| {
        let shape = buffer.shape().iter().map(|extent| extent.substitute(&get_size)).collect();
        let alignments = buffer.alignments().to_vec();
        (buffer.clone(), Buffer::with_storage(buffer.name(), buffer.dtype(), shape, buffer.scope(), alignments))
    };
    let buffers: FxHashMap<Buffer, Buffer> = func.params.iter().chain(&func.temps).map(redeclare).collect();
    let specialize = |stmt: &Stmt| {
        let mut replace_load = |buffer: &Buffer, indices: &[Index]| Some(buffers[buffer].at(indices));
        let stmt = stmt.substitute(&get_size).map_exprs(&mut |expr| expr.map_loads(&mut replace_load));
        replace_stmt_buffers(&stmt, &buffers)
    };
    let [params, temps] = [&func.params, &func.temps].map(|list| list.iter().map(|old| buffers[old].clone()).collect());
    Func { params, temps, sizes: Vec::new(), body: func.body.iter().map(specialize).collect(), ..func.clone() }
}

/// Replaces the buffers that statements name themselves, outside their expressions.
fn replace_stmt_buffers(stmt: &Stmt, buffers: &FxHashMap<Buffer, Buffer>) -> Stmt {
    match stmt {
        Stmt::Store(store) => Store { buffer: buffers[&store.buffer].clone(), ..Store::clone(store) }.into(),
        Stmt::Prefetch(hint) => Prefetch { buffer: buffers[&hint.buffer].clone(), offset: hint.offset.clone() }.into(),
        Stmt::Call(call) => call.map_buffers(|buffer| buffers[buffer].clone()).into(),
        _ => stmt.map_bodies(&mut |body| body.iter().map(|inner| replace_stmt_buffers(inner, buffers)).collect()),
    }
}

#[cfg(test)]
mod tests {
    use tilery_ir::DType;
    use tilery_ir::te::{Tensor, create_func};

    use super::*;

    #[test]
    fn verification_uses_launch_sizes() {
        let [capacity, length] = ["capacity", "length"].map(Var::size);
        let cache = Tensor::placeholder("cache", DType::F32, &[(&capacity).into()]);
        let prefix = Tensor::compute("prefix", &[length.into()], |indices| cache.at(indices));
        let func = create_func("read_prefix", &[cache], &[prefix]).unwrap();
        let verify_length = |length: i64| {
            let sizes: Vec<i64> = func.sizes.iter().map(|size| if *size == capacity { 8 } else { length }).collect();
            verify_kernel(&specialize_sizes(&func, &sizes))
        };
        assert!(verify_func(&func).is_err());
        verify_length(8).unwrap();
        assert!(verify_length(9).unwrap_err().message.contains("out of bounds"));
    }
}
