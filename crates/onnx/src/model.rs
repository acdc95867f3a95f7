use std::path::PathBuf;

use bytes::Bytes;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_base::signature::{Declaration, Metadata, Signature, Type};
use tilery_base::{DType, ForeignFormat};
use tilery_graph::{Builder, Error, ErrorKind, Graph, Output, Result, Specialization};

use crate::external::{ExternalData, ExternalFiles};
use crate::import::Importer;
use crate::inputs::Inputs;
use crate::operators::Opsets;
use crate::proto::{FunctionProto, GraphProto, ModelProto, ValueInfoProto};
use crate::types;
use crate::validate::{FunctionKey, has_type, validate_model};

/// Each pass starts from the size equalities that the previous one found. Every pass produces a correct graph.
const MAX_PASSES: usize = 4;

/// An ONNX model that uses only supported operators, with its stored tensors loaded.
pub struct Model {
    pub(crate) graph: GraphProto,
    pub(crate) opsets: Opsets,
    pub(crate) functions: FxHashMap<FunctionKey, FunctionProto>,
    pub(crate) node_count: usize,
    signature: Signature,
    external_data: Vec<(PathBuf, Bytes)>,
}

impl Model {
    /// Reads an ONNX file without copying its tensors. Without `files`, a model with external data is refused.
    pub fn parse(bytes: Bytes, files: Option<ExternalFiles>) -> Result<Model> {
        let (mut proto, mut graph) = decode_model(bytes)?;
        let mut external = ExternalData::new(files);
        let validated = validate_model(&mut proto, &mut graph, &mut external)?;
        let mut model = Model {
            opsets: Opsets::new(&proto.opset_import),
            functions: validated.functions,
            node_count: validated.node_count,
            signature: build_signature(proto, &graph)?,
            external_data: external.files,
            graph,
        };
        if !model.graph.output.iter().all(has_type)
            && let Ok(graph) = model.import(&Specialization::default())
        {
            for (declared, output) in model.signature.outputs.iter_mut().zip(graph.outputs) {
                declared.kind = output.value.get_type();
            }
        }
        Ok(model)
    }

    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The files, other than its own, that the model's tensors are in.
    pub fn external_data(&self) -> &[(PathBuf, Bytes)] {
        &self.external_data
    }

    /// Makes one variant of the model. With no call, an error may only mean that one [is needed](Error::needs_call).
    pub fn import(&self, specialization: &Specialization) -> Result<Graph> {
        let (mut inputs, declared) = Inputs::new(&self.signature, specialization)?;
        let (mut sizes, mut passes) = (declared.clone(), 0);
        loop {
            let graph_inputs = inputs.build_placeholders(&sizes);
            let values = graph_inputs.iter().map(|input| (input.name.clone(), Inputs::to_graph_value(input))).collect();
            let builder = Builder::new(graph_inputs, sizes, specialization.disable_speculation);
            let result = Importer::new(self, &builder, specialization.targets_cpu).import_main_graph(values);
            sizes = builder.input_sizes();
            let another_pass = sizes.prepare_next_pass().filter(|_| passes + 1 < MAX_PASSES);
            sizes = match (result, another_pass) {
                (Ok(_), Some(learned)) => {
                    passes += 1;
                    learned
                }
                (Ok((outputs, intermediates)), None) => {
                    self.check_output_types(&outputs)?;
                    return Ok(builder.finish_graph(outputs, intermediates));
                }
                (Err(error), _) => match &error.kind {
                    // What was assumed may be about sizes that these inputs no longer bind.
                    ErrorKind::NeedsCall { contents_of } if inputs.specialize_contents(contents_of) => declared.clone(),
                    ErrorKind::Operands if sizes.has_speculated_constant() => {
                        return Err(Error { kind: ErrorKind::NeedsCall { contents_of: Vec::new() }, ..error });
                    }
                    _ => return Err(error),
                },
            };
        }
    }

    fn check_output_types(&self, outputs: &[Output]) -> Result<()> {
        for ((output, declared), proto) in outputs.iter().zip(&self.signature.outputs).zip(&self.graph.output) {
            let (actual, declared) = (output.value.get_type(), declared.kind);
            if has_type(proto) && (actual.dtype, actual.sequence) != (declared.dtype, declared.sequence) {
                let message = format!("it is declared to be a {declared}, but is a {actual}");
                return Err(Error::new_invalid_model(message).with_location(format_args!("output {:?}", output.name)));
            }
        }
        Ok(())
    }
}

/// The model without its graph, and the graph.
pub(crate) fn decode_model(bytes: Bytes) -> Result<(ModelProto, GraphProto)> {
    if bytes.get(4..8) == Some(b"ORTM") {
        return Err(Error::new_unsupported("this is in ONNX Runtime's own .ort format; use the original .onnx model"));
    }
    let foreign_format = ForeignFormat::detect(&bytes);
    let not_onnx = |cause: &dyn std::fmt::Display| {
        Error::new_invalid_model(match foreign_format {
            Some(ForeignFormat { description, help }) => {
                format!("this is {description}, not an ONNX model\nhelp: {help}")
            }
            None => format!("this is not an ONNX model: {cause}"),
        })
    };
    let mut proto = ModelProto::decode(bytes).map_err(|error| not_onnx(&error))?;
    let graph = proto.graph.take().ok_or_else(|| not_onnx(&"it has no graph"))?;
    Ok((proto, graph))
}

pub(crate) fn collect_initializer_names(graph: &GraphProto) -> FxHashSet<&str> {
    let sparse = graph.sparse_initializer.iter().filter_map(|sparse| sparse.values.as_ref());
    graph.initializer.iter().chain(sparse).map(|tensor| tensor.name.as_str()).collect()
}

fn build_signature(proto: ModelProto, graph: &GraphProto) -> Result<Signature> {
    let defaults = collect_initializer_names(graph);
    let declaration = |value: &ValueInfoProto| match has_type(value) {
        true => types::import_declaration(&value.name, value.r#type.as_ref()),
        false => {
            let kind = Type { dtype: DType::F32, rank: None, sequence: false, optional: false };
            Ok(Declaration { name: value.name.clone(), kind, shape: None })
        }
    };
    let inputs = graph.input.iter().map(declaration).collect::<Result<Vec<_>>>()?;
    let (overridable_inputs, inputs) = inputs.into_iter().partition(|input| defaults.contains(input.name.as_str()));
    let metadata = Metadata {
        producer_name: proto.producer_name,
        graph_name: graph.name.clone(),
        domain: proto.domain,
        description: proto.doc_string,
        graph_description: graph.doc_string.clone(),
        version: proto.model_version,
        custom: proto.metadata_props.into_iter().map(|entry| (entry.key, entry.value)).collect(),
    };
    let outputs = graph.output.iter().map(declaration).collect::<Result<_>>()?;
    Ok(Signature { inputs, overridable_inputs, outputs, metadata })
}
