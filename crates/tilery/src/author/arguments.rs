//! Checks a call against a function's parameters, and infers the symbolic sizes from the shapes.

use tilery_base::abi::MAX_SIZE;
use tilery_ir::{Func, Index, Var};
use tilery_runtime::{Buffer, DType, Device, Element, Error, Result, compute_byte_count};

/// A dense row-major array that a kernel reads or writes.
pub struct Argument<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub data: Buffer<'a>,
}

impl<'a> Argument<'a> {
    pub fn input<T: Element>(shape: &'a [usize], elements: &'a [T]) -> Argument<'a> {
        Argument { dtype: T::DTYPE, shape, data: Buffer::Read(bytemuck::cast_slice(elements)) }
    }

    pub fn output<T: Element>(shape: &'a [usize], elements: &'a mut [T]) -> Argument<'a> {
        Argument { dtype: T::DTYPE, shape, data: Buffer::Write(bytemuck::cast_slice_mut(elements)) }
    }
}

/// What a function must be called with.
pub struct Parameters {
    function: String,
    /// Each with whether the function writes it.
    buffers: Vec<(tilery_ir::Buffer, bool)>,
    sizes: Vec<Var>,
}

impl Parameters {
    pub fn from_func(func: &Func) -> Parameters {
        let buffers = func.params.iter().map(|param| (param.clone(), func.writes_buffer(param))).collect();
        Parameters { function: func.name.clone(), buffers, sizes: func.sizes.clone() }
    }

    /// The name of each parameter and whether it is written, for a call with `count` arguments.
    pub fn get_access_modes(&self, count: usize) -> Result<Vec<(&str, bool)>> {
        let access_modes: Vec<_> =
            self.buffers.iter().map(|(buffer, is_written)| (buffer.name(), *is_written)).collect();
        if access_modes.len() != count {
            let names: Vec<&str> = access_modes.iter().map(|(name, _)| *name).collect();
            let message = format!("{} takes the arrays ({}), but got {count}", self.function, names.join(", "));
            return Err(
                Error::new_invalid_argument(message).with_help("pass the outputs too; the kernel writes into them")
            );
        }
        Ok(access_modes)
    }

    pub(crate) fn bind_arguments<'a>(
        &self,
        arguments: Vec<Argument<'a>>,
        named: &[(&str, i64)],
        device: Device,
    ) -> Result<(Vec<Buffer<'a>>, Vec<i64>)> {
        self.get_access_modes(arguments.len())?;
        let known = self.solve_sizes(&arguments, named)?;
        for ((param, is_written), argument) in self.buffers.iter().zip(&arguments) {
            check_argument(param, *is_written, argument, &known)
                .and_then(|()| device.check_accessible(argument.data.device()))
                .map_err(|error| error.with_context(format!("argument {}", param.name())))?;
        }
        let value = |size: &Var| match lookup_size(&known, size) {
            Some(value @ 0..=MAX_SIZE) => Ok(value),
            Some(value) => {
                Err(Error::new_invalid_argument(format!("size {size:?} is {value}, outside 0..={MAX_SIZE}")))
            }
            None => Err(Error::new_invalid_argument(format!("size {size:?} does not follow from the shapes"))
                .with_help("give it by name")),
        };
        let sizes = self.sizes.iter().map(value).collect::<Result<_>>()?;
        Ok((arguments.into_iter().map(|argument| argument.data).collect(), sizes))
    }

    /// Solves for each size that some extent is linear in, until no more follow.
    fn solve_sizes(&self, arguments: &[Argument], named: &[(&str, i64)]) -> Result<Vec<(Var, i64)>> {
        let mut known = Vec::new();
        for (name, value) in named {
            let unknown = || {
                Error::new_invalid_argument(format!("{} has no size {name}; it has {:?}", self.function, self.sizes))
            };
            known.push((self.sizes.iter().find(|size| size.name() == *name).ok_or_else(unknown)?.clone(), *value));
        }
        let extents = self.buffers.iter().zip(arguments).flat_map(|((param, _), x)| param.shape().iter().zip(x.shape));
        let mut symbolic: Vec<(&Index, &usize)> = extents.filter(|(extent, _)| extent.as_const().is_none()).collect();
        // Extents that are a single size variable come first, so that a mismatch is reported on the derived extent.
        symbolic.sort_by_key(|(extent, _)| extent.as_var().is_none());
        while let Some(solved) = symbolic.iter().find_map(|(extent, actual)| solve_next_size(extent, **actual, &known))
        {
            known.push(solved);
        }
        Ok(known)
    }
}

fn lookup_size(known: &[(Var, i64)], size: &Var) -> Option<i64> {
    known.iter().find(|(other, _)| other == size).map(|(_, value)| *value)
}

fn solve_next_size(extent: &Index, actual: usize, known: &[(Var, i64)]) -> Option<(Var, i64)> {
    let size = extent.get_vars().into_iter().find(|size| lookup_size(known, size).is_none())?;
    let (stride, rest) = extent.decompose_linear(&size)?;
    let [stride, rest] = [stride, rest].map(|part| part.evaluate(&|size| lookup_size(known, size)));
    Some((size, i64::try_from(actual).ok()?.checked_sub(rest?)?.checked_div(stride?)?))
}

fn check_argument(
    param: &tilery_ir::Buffer,
    is_written: bool,
    argument: &Argument,
    known: &[(Var, i64)],
) -> Result<()> {
    if argument.dtype != param.dtype() {
        let error = Error::new_invalid_argument(format!(
            "it has dtype {}, but the kernel takes {}",
            argument.dtype,
            param.dtype()
        ));
        return Err(error.with_help(format!("convert it to {}", param.dtype())));
    }
    // An extent whose sizes are not all known is reported with those.
    let fits = |(extent, actual): (&Index, &usize)| {
        extent.has_var_where(&mut |size| lookup_size(known, size).is_none())
            || extent.evaluate(&|size| lookup_size(known, size)).map(|value| value.max(0) as usize) == Some(*actual)
    };
    if argument.shape.len() != param.rank() || !param.shape().iter().zip(argument.shape).all(fits) {
        let used = known.iter().filter(|(size, _)| param.shape().iter().any(|extent| extent.uses_var(size)));
        let sizes: String = used.map(|(size, value)| format!(", with {size:?} = {value}")).collect();
        return Err(Error::new_invalid_argument(format!(
            "it has shape {:?}, but the kernel takes {:?}{sizes}",
            argument.shape,
            param.shape()
        )));
    }
    if is_written && !argument.data.is_writable() {
        return Err(Error::new_invalid_argument("the kernel writes it, but it is read-only"));
    }
    let length = argument.data.byte_len();
    match compute_byte_count(argument.dtype, argument.shape)? {
        needed if needed == length => Ok(()),
        needed => Err(Error::new_invalid_argument(format!("its shape needs {needed} bytes, but it has {length}"))),
    }
}
