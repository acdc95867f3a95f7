//! Small models, written as protobuf messages.

use prost::Message;
use tilery_onnx::Model;
use tilery_onnx::proto::tensor_shape_proto::{Dimension, dimension};
use tilery_onnx::proto::*;

pub enum Extent {
    Static(i64),
    Dynamic,
}

pub fn build_node(operator: &str, inputs: &[&str], output: &str) -> NodeProto {
    let input = inputs.iter().map(|name| name.to_string()).collect();
    NodeProto { op_type: operator.into(), input, output: vec![output.into()], ..NodeProto::default() }
}

pub fn with_integer_attribute(mut node: NodeProto, name: &str, i: i64) -> NodeProto {
    node.attribute.push(AttributeProto {
        name: name.into(),
        r#type: AttributeType::Int.into(),
        i,
        ..AttributeProto::default()
    });
    node
}

pub fn build_ints_constant(output: &str, values: &[i64]) -> NodeProto {
    let value = AttributeProto {
        name: "value_ints".into(),
        r#type: AttributeType::Ints.into(),
        ints: values.to_vec(),
        ..AttributeProto::default()
    };
    NodeProto { attribute: vec![value], ..build_node("Constant", &[], output) }
}

/// The model with these float32 inputs whose output is `y`.
pub fn build_model(inputs: &[(&str, &[Extent])], node: Vec<NodeProto>) -> Model {
    let dimension = |extent: &Extent| match extent {
        Extent::Static(extent) => {
            Dimension { value: Some(dimension::Value::DimValue(*extent)), ..Dimension::default() }
        }
        Extent::Dynamic => Dimension::default(),
    };
    let input = |(name, shape): &(&str, &[Extent])| {
        let tensor = type_proto::Tensor {
            elem_type: DataType::Float.into(),
            shape: Some(TensorShapeProto { dim: shape.iter().map(dimension).collect() }),
        };
        ValueInfoProto {
            name: name.to_string(),
            r#type: Some(TypeProto { value: Some(type_proto::Value::TensorType(tensor)), ..TypeProto::default() }),
        }
    };
    let output = vec![ValueInfoProto { name: "y".into(), r#type: None }];
    let graph = GraphProto { node, input: inputs.iter().map(input).collect(), output, ..GraphProto::default() };
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 21 }];
    let proto = ModelProto { graph: Some(graph), opset_import, ..ModelProto::default() };
    Model::parse(proto.encode_to_vec().into(), None).unwrap()
}
