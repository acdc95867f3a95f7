//! Implements `include/tilery.h`, which documents each function's preconditions.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use crate::{DType, Error, Model, Program, Result, Tensor, Value, compute_byte_count};

#[repr(C)]
struct CTensor {
    name: *const c_char,
    dtype: u32,
    rank: usize,
    shape: *const usize,
    data: *const u8,
}

struct CModel {
    model: Model,
    input_names: Vec<CString>,
}

struct COutputs {
    views: Vec<CTensor>,
    _owned_outputs: Vec<(CString, Value<'static>)>,
}

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs `body`. On an error or panic, stores the message for `tilery_last_error` and returns null.
fn catch_errors<T>(body: impl FnOnce() -> Result<*const T>) -> *const T {
    let result =
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::new_internal("the runtime panicked")));
    result.unwrap_or_else(|error| {
        LAST_ERROR.set(to_c_string(&error.to_string()));
        ptr::null()
    })
}

fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "\\0")).expect("NUL bytes were escaped")
}

fn make_null_error(argument_name: &str) -> Error {
    Error::new_invalid_argument(format!("{argument_name} is NULL"))
}

fn get_element<T>(items: &[T], index: usize) -> Result<&T> {
    items
        .get(index)
        .ok_or_else(|| Error::new_invalid_argument(format!("the index is {index}, but the count is {}", items.len())))
}

/// # Safety
/// `start` is null, or is NUL-terminated and outlives `'a`.
unsafe fn borrow_c_str<'a>(start: *const c_char, argument_name: &str) -> Result<&'a str> {
    // SAFETY: guaranteed by the caller.
    let text =
        (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }).ok_or_else(|| make_null_error(argument_name))?;
    text.to_str().map_err(|_| Error::new_invalid_argument(format!("{argument_name} is not UTF-8")))
}

/// # Safety
/// `start` is null, or has `len` elements that outlive `'a`.
unsafe fn borrow_c_array<'a, T>(start: *const T, len: usize, argument_name: &str) -> Result<&'a [T]> {
    match (len, start.is_null()) {
        (0, _) => Ok(&[]),
        (_, true) => Err(make_null_error(argument_name)),
        // SAFETY: guaranteed by the caller.
        (_, false) => Ok(unsafe { std::slice::from_raw_parts(start, len) }),
    }
}

impl CTensor {
    /// # Safety
    /// The pointers are null, or as the header describes them.
    unsafe fn to_named_value(&self) -> Result<(&str, Value<'_>)> {
        let dtype =
            *get_element(&DType::ALL, self.dtype as usize).map_err(|error| error.with_context("an input's dtype"))?;
        // SAFETY: guaranteed by the caller.
        unsafe {
            let shape = borrow_c_array(self.shape, self.rank, "an input's shape")?;
            let data = borrow_c_array(self.data, compute_byte_count(dtype, shape)?, "an input's data")?;
            Ok((borrow_c_str(self.name, "an input's name")?, Tensor::from_bytes(dtype, shape, data)?.into()))
        }
    }

    fn from_tensor(name: &CStr, tensor: &Tensor) -> Result<CTensor> {
        let (shape, data) = (tensor.shape(), tensor.try_bytes()?.as_ptr());
        Ok(CTensor {
            name: name.as_ptr(),
            dtype: tensor.dtype() as u32,
            rank: shape.len(),
            shape: shape.as_ptr(),
            data,
        })
    }
}

#[unsafe(no_mangle)]
extern "C" fn tilery_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|message| message.as_ptr())
}

fn create_model(program: Program, threads: usize) -> Result<*const CModel> {
    let model = Model::new(program)?;
    let model = if threads == 0 { model } else { model.with_threads(threads)? };
    let input_names = model.signature().inputs.iter().map(|input| to_c_string(&input.name)).collect();
    Ok(Box::into_raw(Box::new(CModel { model, input_names })))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tilery_model_load(path: *const c_char, threads: usize) -> *const CModel {
    // SAFETY: the header requires a C string.
    catch_errors(|| create_model(Program::load(unsafe { borrow_c_str(path, "the path")? })?, threads))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tilery_model_load_mapped(path: *const c_char, threads: usize) -> *const CModel {
    // SAFETY: the header asks for a C string, and for a file that is not written to.
    catch_errors(|| create_model(unsafe { Program::load_mapped(borrow_c_str(path, "the path")?)? }, threads))
}

#[unsafe(no_mangle)]
extern "C" fn tilery_model_free(_: Option<Box<CModel>>) {}

#[unsafe(no_mangle)]
extern "C" fn tilery_input_count(model: Option<&CModel>) -> usize {
    model.map_or(0, |model| model.input_names.len())
}

#[unsafe(no_mangle)]
extern "C" fn tilery_input_name(model: Option<&CModel>, index: usize) -> *const c_char {
    catch_errors(|| Ok(get_element(&model.ok_or_else(|| make_null_error("the model"))?.input_names, index)?.as_ptr()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn tilery_run(model: Option<&CModel>, inputs: *const CTensor, count: usize) -> *const COutputs {
    catch_errors(|| {
        let model = &model.ok_or_else(|| make_null_error("the model"))?.model;
        // SAFETY: the header requires `count` valid tensors.
        let inputs = unsafe {
            borrow_c_array(inputs, count, "inputs")?
                .iter()
                .map(|input| input.to_named_value())
                .collect::<Result<Vec<_>>>()?
        };
        let names = model.signature().outputs.iter().map(|output| to_c_string(&output.name));
        let outputs: Vec<_> = names.zip(model.run(&inputs)?).collect();
        let views =
            outputs.iter().map(|(name, value)| CTensor::from_tensor(name, value.tensor()?)).collect::<Result<_>>()?;
        Ok(Box::into_raw(Box::new(COutputs { views, _owned_outputs: outputs })))
    })
}

#[unsafe(no_mangle)]
extern "C" fn tilery_outputs_free(_: Option<Box<COutputs>>) {}

#[unsafe(no_mangle)]
extern "C" fn tilery_output_count(outputs: Option<&COutputs>) -> usize {
    outputs.map_or(0, |outputs| outputs.views.len())
}

#[unsafe(no_mangle)]
extern "C" fn tilery_output(outputs: Option<&COutputs>, index: usize) -> *const CTensor {
    catch_errors(|| get_element(&outputs.ok_or_else(|| make_null_error("outputs"))?.views, index).map(ptr::from_ref))
}
