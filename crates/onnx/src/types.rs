//! Converts ONNX types to Tilery types.

use tilery_base::DType;
use tilery_base::signature::{Declaration, Dimension, Type};
use tilery_graph::{Error, MAX_RANK, Result};

use crate::proto::type_proto::Value;
use crate::proto::{DataType, TypeProto, tensor_shape_proto};

/// The element type with this number in ONNX's `TensorProto.DataType`.
pub fn import_dtype(code: i64) -> Result<DType> {
    Ok(match i32::try_from(code).ok().and_then(|code| DataType::try_from(code).ok()) {
        Some(DataType::Bool) => DType::Bool,
        Some(DataType::Int8) => DType::I8,
        Some(DataType::Int16) => DType::I16,
        Some(DataType::Int32) => DType::I32,
        Some(DataType::Int64) => DType::I64,
        Some(DataType::Uint8) => DType::U8,
        Some(DataType::Uint16) => DType::U16,
        Some(DataType::Uint32) => DType::U32,
        Some(DataType::Uint64) => DType::U64,
        Some(DataType::Float16) => DType::F16,
        Some(DataType::Bfloat16) => DType::BF16,
        Some(DataType::Float) => DType::F32,
        Some(DataType::Double) => DType::F64,
        Some(DataType::Undefined) | None => {
            return Err(Error::new_invalid_model(format!("{code} is not the number of an element type")));
        }
        Some(other) => {
            let name = other.as_str_name().to_lowercase();
            return Err(Error::new_unsupported(format!("the element type {name} is not supported")));
        }
    })
}

pub fn import_declaration(name: &str, declared: Option<&TypeProto>) -> Result<Declaration> {
    let (optional, present) = match declared.and_then(|outer| outer.value.as_ref()) {
        Some(Value::OptionalType(container)) => (true, container.elem_type.as_deref()),
        _ => (false, declared),
    };
    let (sequence, element) = match present.and_then(|outer| outer.value.as_ref()) {
        Some(Value::SequenceType(container)) => (true, container.elem_type.as_deref()),
        _ => (false, present),
    };
    let tensor = match element.and_then(|element| element.value.as_ref()) {
        Some(Value::TensorType(tensor)) => tensor,
        Some(Value::MapType(_)) => return Err(Error::new_invalid_model("maps are not supported")),
        Some(Value::SparseTensorType(_)) => return Err(Error::new_invalid_model("sparse tensors are not supported")),
        _ => {
            return Err(Error::new_invalid_model(
                "the type must be a tensor, a sequence of tensors, or an optional of either",
            ));
        }
    };
    let shape: Option<Vec<Dimension>> =
        tensor.shape.as_ref().map(|shape| shape.dim.iter().map(import_dimension).collect());
    let rank = shape.as_ref().map(Vec::len);
    if rank > Some(MAX_RANK) {
        return Err(Error::new_invalid_model(format!("the rank is past the limit of {MAX_RANK}")));
    }
    let dtype = import_dtype(tensor.elem_type.into())?;
    let kind = Type { dtype, rank, sequence, optional };
    Ok(Declaration { name: name.into(), kind, shape })
}

fn import_dimension(declared: &tensor_shape_proto::Dimension) -> Dimension {
    use tensor_shape_proto::dimension::Value::{DimParam, DimValue};
    match &declared.value {
        Some(DimValue(extent)) => usize::try_from(*extent).map_or(Dimension::Unknown, Dimension::Fixed),
        Some(DimParam(symbol)) if !symbol.is_empty() => Dimension::Named(symbol.clone()),
        _ => Dimension::Unknown,
    }
}
