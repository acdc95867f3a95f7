//! Walks a model's graphs and functions, and builds each node.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tilery_graph::{Builder, Container, Depth, Error, Intermediate, Output, Result, Value};
use tilery_ir::te::Tensor;

use crate::node::Node;
use crate::operators::{self, Opsets};
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, ValueInfoProto};
use crate::validate::{MAX_NESTING, get_callee_key};
use crate::{Model, tensor};

/// A loop body is rebuilt until its shapes reach a fixed point, which multiplies in nested loops. This bounds the
/// average.
const MAX_BUILDS_PER_NODE: usize = 256;

pub struct Importer<'a> {
    model: &'a Model,
    pub builder: &'a Builder,
    remaining_builds: Cell<usize>,
    /// The sequences whose tensors are known without running anything.
    pub known_sequences: RefCell<FxHashMap<Container, Rc<[Tensor]>>>,
    /// The results of `DFT` and `STFT`.
    pub spectra: RefCell<FxHashSet<Tensor>>,
    /// The 4-bit initializers, which are represented in 8-bit types.
    pub int4_tensors: RefCell<FxHashSet<Tensor>>,
    pub targets_cpu: bool,
}

/// The names of one graph or function body.
pub struct Frame<'a> {
    /// The graph around a subgraph. A function sees no names but its own.
    enclosing: Option<&'a Frame<'a>>,
    opsets: &'a Opsets,
    /// The attributes of the call whose function this is part of.
    call_attributes: &'a [Attribute<'a>],
    /// `None` for an optional input that a function's caller left out.
    values: FxHashMap<&'a str, Option<Value>>,
    depth: Depth,
    nesting: usize,
}

/// An attribute under the name that its node gives it.
pub type Attribute<'a> = (&'a str, &'a AttributeProto);

/// An operator with its attributes, inputs and named outputs: all that the results of most nodes depend on.
type NodeKey<'a> = (&'a str, &'a str, Vec<(&'a str, Vec<u8>)>, Vec<Option<Value>>, Vec<bool>);

impl<'a> Importer<'a> {
    pub fn new(model: &'a Model, builder: &'a Builder, targets_cpu: bool) -> Importer<'a> {
        let remaining_builds = Cell::new(model.node_count * MAX_BUILDS_PER_NODE);
        Importer {
            model,
            builder,
            remaining_builds,
            spectra: RefCell::default(),
            known_sequences: RefCell::default(),
            int4_tensors: RefCell::default(),
            targets_cpu,
        }
    }

    pub fn import_main_graph(&self, inputs: Vec<(String, Value)>) -> Result<(Vec<Output>, Vec<Intermediate>)> {
        let (graph, depth) = (&self.model.graph, self.builder.get_depth());
        let (values, opsets) = (FxHashMap::default(), &self.model.opsets);
        let mut frame = Frame { enclosing: None, opsets, call_attributes: &[], values, depth, nesting: 0 };
        let inputs = inputs.iter().map(|(name, value)| (name.as_str(), value.clone()));
        let values = self.import_graph(&mut frame, graph, inputs)?;
        let outputs =
            graph.output.iter().zip(values).map(|(output, value)| Output { name: output.name.clone(), value });
        let mut intermediates = Vec::new();
        for node in graph.node.iter().filter(|node| node.op_type != "Constant") {
            for name in &node.output {
                if let Some(Some(Value::Tensor(tensor))) = frame.values.get(name.as_str()) {
                    intermediates.push(Intermediate {
                        node: node.get_label().into(),
                        name: name.clone(),
                        tensor: tensor.clone(),
                    });
                }
            }
        }
        Ok((outputs.collect(), intermediates))
    }

    /// Imports a node's subgraph on these inputs, at the builder's current depth.
    pub fn import_subgraph(&self, enclosing: &Frame, graph: &GraphProto, inputs: &[Value]) -> Result<Vec<Value>> {
        let parameters = get_subgraph_parameters(graph, inputs.len())?;
        let mut frame = Frame { enclosing: Some(enclosing), ..self.create_inner_frame(enclosing)? };
        self.import_graph(
            &mut frame,
            graph,
            parameters.iter().map(|input| input.name.as_str()).zip(inputs.iter().cloned()),
        )
    }

    pub fn is_int4(&self, value: &Value) -> bool {
        value.as_tensor().is_some_and(|tensor| self.int4_tensors.borrow().contains(tensor))
    }

    fn create_inner_frame<'f>(&self, outer: &Frame<'f>) -> Result<Frame<'f>> {
        if outer.nesting == MAX_NESTING {
            return Err(Error::new_invalid_model(format!(
                "subgraphs and functions are nested past the limit of {MAX_NESTING}"
            )));
        }
        let (values, depth) = (FxHashMap::default(), self.builder.get_depth());
        Ok(Frame { enclosing: None, values, depth, nesting: outer.nesting + 1, ..*outer })
    }

    fn import_graph<'f>(
        &self,
        frame: &mut Frame<'f>,
        graph: &'f GraphProto,
        inputs: impl Iterator<Item = (&'f str, Value)>,
    ) -> Result<Vec<Value>> {
        for initializer in &graph.initializer {
            let constant = tensor::import_constant(initializer)?;
            if tensor::is_int4(initializer) {
                self.int4_tensors.borrow_mut().insert(constant.clone());
            }
            frame.values.insert(&initializer.name, Some(constant.into()));
        }
        for initializer in &graph.sparse_initializer {
            let name = initializer.values.as_ref().map_or("", |values| &values.name);
            let dense = tensor::import_sparse_constant(initializer)
                .map_err(|error| error.with_location(format_args!("initializer {name:?}")))?;
            frame.values.insert(name, Some(dense.into()));
        }
        frame.values.extend(inputs.map(|(name, value)| (name, Some(value))));
        self.import_nodes(frame, &graph.node)?;
        graph.output.iter().map(|output| self.lookup_output(frame, &output.name)).collect()
    }

    fn lookup_value(&self, frame: &Frame, name: &str) -> Option<Value> {
        let mut frames = std::iter::successors(Some(frame), |frame| frame.enclosing);
        let (value, depth) = frames.find_map(|frame| Some((frame.values.get(name)?, frame.depth)))?;
        Some(self.builder.capture_value(value.as_ref()?, depth))
    }

    fn lookup_output(&self, frame: &Frame, name: &str) -> Result<Value> {
        let value = self
            .lookup_value(frame, name)
            .ok_or_else(|| Error::new_invalid_model(format!("output {name:?} has no value")))?;
        if self.is_int4(&value) {
            return Err(Error::new_unsupported(format!("output {name:?} is int4 or uint4, which is not supported")));
        }
        Ok(value)
    }

    fn import_nodes<'f>(&self, frame: &mut Frame<'f>, nodes: &'f [NodeProto]) -> Result<()> {
        let mut results_by_key = FxHashMap::default();
        for node in nodes {
            let results = self
                .import_node(frame, node, &mut results_by_key)
                .map_err(|error| error.with_location(node.describe_location()))?;
            let named = node.output.iter().zip(results).filter(|(name, _)| !name.is_empty());
            frame.values.extend(named.map(|(name, value)| (name.as_str(), Some(value))));
        }
        Ok(())
    }

    fn import_node<'f>(
        &self,
        frame: &Frame<'f>,
        proto: &'f NodeProto,
        results_by_key: &mut FxHashMap<NodeKey<'f>, Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let remaining_builds = self.remaining_builds.get().checked_sub(1);
        self.remaining_builds.set(
            remaining_builds
                .ok_or_else(|| Error::new_invalid_model("loops that change shapes are nested too deeply"))?,
        );
        let inputs: Vec<Option<Value>> = proto.input.iter().map(|name| self.lookup_value(frame, name)).collect();
        let attributes: Vec<Attribute> =
            proto.attribute.iter().filter_map(|attribute| frame.resolve_attribute(attribute)).collect();
        let results = match self.model.functions.get(&get_callee_key(proto)) {
            Some(function) => self.inline_function(frame, function, inputs, attributes)?,
            None => {
                let (operator, opset) = operators::find_operator(proto, frame.opsets)?;
                if !operator.accepts_int4 && inputs.iter().flatten().any(|input| self.is_int4(input)) {
                    return Err(Error::new_unsupported(
                        "only DequantizeLinear and GatherBlockQuantized support the element types int4 and uint4",
                    ));
                }
                let is_deterministic =
                    !operator.is_random && !inputs.is_empty() && attributes.iter().all(|(_, proto)| proto.g.is_none());
                let key = is_deterministic.then(|| {
                    let encoded = attributes.iter().map(|(name, proto)| (*name, proto.encode_to_vec())).collect();
                    let is_named = proto.output.iter().map(|name| !name.is_empty()).collect();
                    (&*proto.domain, &*proto.op_type, encoded, inputs.clone(), is_named)
                });
                match key.as_ref().and_then(|key| results_by_key.get(key)) {
                    Some(results) => results.clone(),
                    None => {
                        let node = Node::new(self, frame, opset, inputs, attributes, &proto.output);
                        let results =
                            self.builder.build_node(proto.get_label().into(), || operator.import_node(&node))?;
                        node.check_all_consumed()?;
                        results_by_key.extend(key.map(|key| (key, results.clone())));
                        results
                    }
                }
            }
        };
        if proto.output.iter().skip(results.len()).any(|name| !name.is_empty()) {
            return Err(Error::new_invalid_model(format!(
                "it names {} outputs, but has {}",
                proto.output.len(),
                results.len()
            )));
        }
        Ok(results)
    }

    fn inline_function(
        &self,
        caller: &Frame,
        function: &'a FunctionProto,
        inputs: Vec<Option<Value>>,
        call_attributes: Vec<Attribute>,
    ) -> Result<Vec<Value>> {
        if inputs.len() > function.input.len() {
            return Err(Error::new_invalid_model(format!(
                "it has {} inputs, but its function takes {}",
                inputs.len(),
                function.input.len()
            )));
        }
        let defaults = function.attribute_proto.iter().map(|default| (default.name.as_str(), default));
        let attributes: Vec<Attribute> = call_attributes.into_iter().chain(defaults).collect();
        let opsets = Opsets::new(&function.opset_import);
        let mut frame = Frame { opsets: &opsets, call_attributes: &attributes, ..self.create_inner_frame(caller)? };
        frame.values.extend(function.input.iter().map(String::as_str).zip(inputs));
        self.import_nodes(&mut frame, &function.node)?;
        function.output.iter().map(|name| self.lookup_output(&frame, name)).collect()
    }
}

/// The inputs of `graph` that its node's `argument_count` arguments bind. IR version 3 lists the initializers among
/// the inputs too, and those keep their stored values.
pub fn get_subgraph_parameters(graph: &GraphProto, argument_count: usize) -> Result<Vec<&ValueInfoProto>> {
    let mut parameters: Vec<&ValueInfoProto> = graph.input.iter().collect();
    if parameters.len() > argument_count {
        let initializers: FxHashSet<_> = graph.initializer.iter().map(|initializer| &initializer.name).collect();
        parameters.retain(|input| !initializers.contains(&input.name));
    }
    if parameters.len() != argument_count {
        return Err(Error::new_invalid_model(format!(
            "the subgraph must take {argument_count} inputs, not {}",
            parameters.len()
        )));
    }
    Ok(parameters)
}

impl<'a> Frame<'a> {
    /// `None` if the attribute refers to one that the function's caller left out.
    fn resolve_attribute(&self, attribute: &'a AttributeProto) -> Option<Attribute<'a>> {
        let value = match attribute.ref_attr_name.as_str() {
            "" => attribute,
            referred => self.call_attributes.iter().find(|(name, _)| *name == referred)?.1,
        };
        Some((&attribute.name, value))
    }
}
