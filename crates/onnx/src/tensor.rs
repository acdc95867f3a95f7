//! The tensors stored in a model.

use std::mem::take;

use tilery_base::{DType, Scalar};
use tilery_graph::{Error, MAX_RANK, MAX_TENSOR_BYTES, Result};
use tilery_ir::te::Tensor;
use tilery_ir::{Expr, Index};
use tilery_ops::{self as ops, StrictAnalyzer};

use crate::external::ExternalData;
use crate::proto::{DataType, SparseTensorProto, TensorProto};
use crate::types;

const STORED_EXTERNALLY: i32 = 1;

/// Whether the elements are int4 or uint4, packed two to a byte. They are unpacked to int8 or uint8.
pub fn is_int4(proto: &TensorProto) -> bool {
    matches!(DataType::try_from(proto.data_type), Ok(DataType::Uint4 | DataType::Int4))
}

/// The unpacked element type, the shape, and the number of stored bytes.
fn describe_storage(proto: &TensorProto) -> Result<(DType, Vec<usize>, usize)> {
    let dtype = match proto.data_type {
        code if code == DataType::Uint4 as i32 => DType::U8,
        code if code == DataType::Int4 as i32 => DType::I8,
        code => types::import_dtype(code.into())?,
    };
    let (shape, byte_count) = compute_shape_and_size(&proto.dims, dtype)?;
    Ok((dtype, shape, if is_int4(proto) { byte_count.div_ceil(2) } else { byte_count }))
}

/// Unpacks the 4-bit elements of `packed`, low bits first. The right shift sign-extends int8.
fn unpack_int4(packed: &Tensor, shape: &[usize]) -> Tensor {
    let shape: Vec<Index> = shape.iter().copied().map(Index::from).collect();
    Tensor::compute("unpacked", &shape, |indices| {
        let offset = Index::flatten(indices, &shape);
        let left_shift = Expr::from((&offset + 1) % 2 * 4).cast(packed.dtype());
        (packed.at([offset / 2]) << left_shift) >> 4_i64
    })
}

/// The extents, and how many bytes the elements take.
fn compute_shape_and_size(dims: &[i64], dtype: DType) -> Result<(Vec<usize>, usize)> {
    let bound = dims.iter().fold(dtype.byte_width() as i64, |bytes, extent| bytes.saturating_mul(*extent.max(&1)));
    if dims.len() > MAX_RANK || bound > MAX_TENSOR_BYTES || dims.iter().any(|extent| *extent < 0) {
        let limits = format!("at most {MAX_RANK} extents, none negative, and at most {MAX_TENSOR_BYTES} bytes");
        return Err(Error::new_invalid_model(format!(
            "a tensor must have {limits}, but the shape begins {:?}",
            &dims[..dims.len().min(MAX_RANK)]
        )));
    }
    let shape: Vec<usize> = dims.iter().map(|&extent| extent as usize).collect();
    let bytes = shape.iter().product::<usize>() * dtype.byte_width();
    Ok((shape, bytes))
}

/// Moves the elements, wherever they are stored, to `raw_data`.
pub fn load_raw_data(proto: &mut TensorProto, external: &mut ExternalData) -> Result<()> {
    let (dtype, _, bytes) = describe_storage(proto)?;
    if proto.data_location == STORED_EXTERNALLY {
        proto.raw_data = external.read_slice(&proto.external_data, bytes)?;
    } else if proto.raw_data.is_empty() {
        let width = dtype.byte_width();
        let data: Vec<u8> = match dtype {
            DType::F32 => take(&mut proto.float_data).into_iter().flat_map(f32::to_le_bytes).collect(),
            DType::F64 => take(&mut proto.double_data).into_iter().flat_map(f64::to_le_bytes).collect(),
            DType::I64 => take(&mut proto.int64_data).into_iter().flat_map(i64::to_le_bytes).collect(),
            DType::U32 | DType::U64 => {
                take(&mut proto.uint64_data).into_iter().flat_map(|x| x.to_le_bytes().into_iter().take(width)).collect()
            }
            _ => {
                take(&mut proto.int32_data).into_iter().flat_map(|x| x.to_le_bytes().into_iter().take(width)).collect()
            }
        };
        proto.raw_data = data.into();
    }
    import_constant(proto).map(drop)
}

/// Imports a tensor that has been [loaded](load_raw_data). It shares its data with the file.
pub fn import_constant(proto: &TensorProto) -> Result<Tensor> {
    let (dtype, shape, bytes) = describe_storage(proto)?;
    if proto.raw_data.len() != bytes {
        let stored = proto.raw_data.len();
        return Err(Error::new_invalid_model(format!(
            "{dtype} of shape {shape:?} takes {bytes} bytes, but {stored} are stored"
        )));
    }
    if is_int4(proto) {
        return Ok(unpack_int4(&Tensor::constant(&proto.name, dtype, &[bytes], proto.raw_data.clone()), &shape));
    }
    Ok(Tensor::constant(&proto.name, dtype, &shape, proto.raw_data.clone()))
}

/// Imports a sparse tensor whose parts have been [loaded](load_raw_data), as a tensor expression for the dense one.
pub fn import_sparse_constant(proto: &SparseTensorProto) -> Result<Tensor> {
    let (Some(values), Some(indices)) = (&proto.values, &proto.indices) else {
        return Err(Error::new_invalid_model("a sparse tensor lacks its values or indices"));
    };
    let (values, indices) = (import_constant(values)?, import_constant(indices)?);
    let shape: Vec<Index> =
        compute_shape_and_size(&proto.dims, values.dtype())?.0.into_iter().map(Index::from).collect();
    let zeros = ops::full(&shape, Scalar::from_int(values.dtype(), 0));
    if indices.rank() != 1 {
        return Ok(ops::scatter_nd(&StrictAnalyzer, &zeros, &indices, &values, None)?);
    }
    let flat = ops::reshape(&StrictAnalyzer, &zeros, &[zeros.count_elements()])?;
    Ok(ops::reshape(&StrictAnalyzer, &ops::scatter_assign(&StrictAnalyzer, &flat, &indices, &values, 0)?, &shape)?)
}
