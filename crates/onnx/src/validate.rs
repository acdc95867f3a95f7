//! Validation that needs no shapes. It also loads stored tensors and sorts nodes topologically.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_graph::{Error, Result};

use crate::external::ExternalData;
use crate::operators::{self, Opsets};
use crate::proto::{
    FunctionProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, ValueInfoProto, type_proto,
};
use crate::{tensor, types};

/// The maximum node count of a model, with its functions inlined.
pub const MAX_NODES: usize = 1_000_000;
/// The maximum nesting depth of subgraphs and functions.
pub const MAX_NESTING: usize = 24;
/// How many locations an error lists for each unsupported feature.
const MAX_LISTED_LOCATIONS: usize = 5;

/// A function's domain, name and overload.
pub type FunctionKey = (String, String, String);

pub fn get_callee_key(node: &NodeProto) -> FunctionKey {
    (node.domain.clone(), node.op_type.clone(), node.overload.clone())
}

fn get_function_key(function: &FunctionProto) -> FunctionKey {
    (function.domain.clone(), function.name.clone(), function.overload.clone())
}

struct Validator<'a> {
    /// `None` if stored tensors are not to be loaded.
    external: Option<&'a mut ExternalData>,
    /// Those not called so far.
    unchecked: FxHashMap<FunctionKey, FunctionProto>,
    being_checked: FxHashSet<FunctionKey>,
    /// Each function with its node count after inlining.
    checked: FxHashMap<FunctionKey, (FunctionProto, usize)>,
    node_count: usize,
    nesting: usize,
    /// What is not supported, and where it is used.
    unsupported: BTreeMap<String, Vec<String>>,
}

/// What validation leaves besides the graph.
pub struct Validated {
    pub functions: FxHashMap<FunctionKey, FunctionProto>,
    pub node_count: usize,
}

pub fn validate_model(
    model: &mut ModelProto,
    graph: &mut GraphProto,
    external: &mut ExternalData,
) -> Result<Validated> {
    let (validator, missing) = check_model(model, graph, Some(external))?;
    validator.reject_unsupported()?;
    reject_undefined_names(missing)?;
    let functions = validator.checked.into_iter().map(|(key, (function, _))| (key, function)).collect();
    Ok(Validated { functions, node_count: validator.node_count })
}

/// Each unsupported feature with the locations that use it, and the node count. It loads no tensors.
pub fn find_unsupported(
    model: &mut ModelProto,
    graph: &mut GraphProto,
) -> Result<(BTreeMap<String, Vec<String>>, usize)> {
    let (validator, _) = check_model(model, graph, None)?;
    Ok((validator.unsupported, validator.node_count))
}

fn check_model<'a>(
    model: &mut ModelProto,
    graph: &mut GraphProto,
    external: Option<&'a mut ExternalData>,
) -> Result<(Validator<'a>, UndefinedNames)> {
    let mut validator = Validator {
        external,
        unchecked: model.functions.drain(..).map(|function| (get_function_key(&function), function)).collect(),
        being_checked: FxHashSet::default(),
        checked: FxHashMap::default(),
        node_count: 0,
        nesting: 0,
        unsupported: BTreeMap::new(),
    };
    let typed_outputs = graph.output.iter().filter(|output| has_type(output)).map(|output| ("output", output));
    for (role, value) in graph.input.iter().map(|input| ("input", input)).chain(typed_outputs) {
        validator.record_unsupported(types::import_declaration(&value.name, value.r#type.as_ref()), || {
            format!("{role} {:?}", value.name)
        });
    }
    let missing = validator.validate_graph(graph, &Opsets::new(&model.opset_import))?;
    Ok((validator, missing))
}

/// An output need not declare its type.
pub fn has_type(value: &ValueInfoProto) -> bool {
    match value.r#type.as_ref().and_then(|declared| declared.value.as_ref()) {
        Some(type_proto::Value::TensorType(tensor)) => tensor.elem_type != 0,
        other => other.is_some(),
    }
}

/// The names that a graph uses and does not define, each with the location of a use.
type UndefinedNames = BTreeMap<String, String>;

fn reject_undefined_names(mut missing: UndefinedNames) -> Result<()> {
    match missing.pop_first() {
        Some((name, location)) => {
            Err(Error::new_invalid_model(format!("{name:?} is not an input, an initializer or any node's output"))
                .with_location(location))
        }
        None => Ok(()),
    }
}

impl Validator<'_> {
    fn record_unsupported<T>(&mut self, result: Result<T>, location: impl FnOnce() -> String) -> Option<T> {
        result.map_err(|error| self.unsupported.entry(error.message).or_default().push(location())).ok()
    }

    fn reject_unsupported(&self) -> Result<()> {
        let line = |(what, locations): (&String, &Vec<String>)| {
            let shown = locations[..locations.len().min(MAX_LISTED_LOCATIONS)].join(", ");
            let more = locations.len().saturating_sub(MAX_LISTED_LOCATIONS);
            if more == 0 { format!("\n  {what}: {shown}") } else { format!("\n  {what}: {shown} and {more} more") }
        };
        match self.unsupported.iter().map(line).collect::<String>() {
            lines if lines.is_empty() => Ok(()),
            lines => Err(Error::new_unsupported(format!("this model cannot be compiled:{lines}"))),
        }
    }

    fn validate_tensor(&mut self, proto: &mut TensorProto, location: impl Fn() -> String) -> Result<()> {
        match self
            .record_unsupported(types::import_dtype(proto.data_type.into()), &location)
            .and(self.external.as_mut())
        {
            Some(external) => tensor::load_raw_data(proto, external).map_err(|error| error.with_location(location())),
            None => Ok(()),
        }
    }

    fn validate_sparse_tensor(&mut self, proto: &mut SparseTensorProto, location: impl Fn() -> String) -> Result<()> {
        proto.values.iter_mut().chain(&mut proto.indices).try_for_each(|part| self.validate_tensor(part, &location))
    }

    fn validate_graph(&mut self, graph: &mut GraphProto, opsets: &Opsets) -> Result<UndefinedNames> {
        let mut defined = FxHashSet::default();
        for input in &graph.input {
            if !defined.insert(input.name.clone()) {
                return Err(Error::new_invalid_model(format!("there are two inputs named {:?}", input.name)));
            }
        }
        for initializer in &mut graph.initializer {
            let name = initializer.name.clone();
            if !tensor::is_int4(initializer) {
                self.validate_tensor(initializer, || format!("initializer {name:?}"))?;
            } else if let Some(external) = &mut self.external {
                tensor::load_raw_data(initializer, external)
                    .map_err(|error| error.with_location(format!("initializer {name:?}")))?;
            }
            defined.insert(name);
        }
        for initializer in &mut graph.sparse_initializer {
            let name = initializer.values.as_ref().map(|values| values.name.clone()).unwrap_or_default();
            self.validate_sparse_tensor(initializer, || format!("initializer {name:?}"))?;
            defined.insert(name);
        }
        self.validate_body(&mut graph.node, &defined, graph.output.iter().map(|output| &output.name), opsets)
    }

    fn validate_body<'a>(
        &mut self,
        nodes: &mut Vec<NodeProto>,
        defined: &FxHashSet<String>,
        results: impl Iterator<Item = &'a String>,
        opsets: &Opsets,
    ) -> Result<UndefinedNames> {
        if self.nesting > MAX_NESTING {
            return Err(Error::new_invalid_model(format!(
                "subgraphs and functions are nested past the limit of {MAX_NESTING}"
            )));
        }
        self.nesting += 1;
        let node = |node: &mut NodeProto| {
            self.validate_node(node, opsets).map_err(|error| error.with_location(node.describe_location()))
        };
        let captured = nodes.iter_mut().map(node).collect::<Result<Vec<UndefinedNames>>>()?;
        self.nesting -= 1;

        let mut producers = FxHashMap::default();
        for (node_index, node) in nodes.iter().enumerate() {
            for output in node.output.iter().filter(|output| !output.is_empty()) {
                if defined.contains(output) || producers.insert(output, node_index).is_some() {
                    return Err(Error::new_invalid_model(format!("{output:?} is already defined"))
                        .with_location(node.describe_location()));
                }
            }
        }
        let mut missing = UndefinedNames::new();
        let mut producer_of = |name: &String, user: &dyn Fn() -> String| {
            if !producers.contains_key(name) && !defined.contains(name) {
                missing.entry(name.clone()).or_insert_with(user);
            }
            producers.get(name).copied()
        };
        let mut dependencies = Vec::new();
        for (node, captured) in nodes.iter().zip(&captured) {
            let inputs = node.input.iter().filter(|input| !input.is_empty());
            let mut producer_indices: BTreeSet<usize> =
                inputs.filter_map(|input| producer_of(input, &|| node.describe_location())).collect();
            producer_indices.extend(captured.iter().filter_map(|(name, user)| producer_of(name, &|| user.clone())));
            dependencies.push(producer_indices);
        }
        for result in results {
            producer_of(result, &|| format!("output {result:?}"));
        }
        let order = sort_topologically(&dependencies).map_err(|node_index| {
            Error::new_invalid_model("it is part of a cycle: it depends on its own output")
                .with_location(nodes[node_index].describe_location())
        })?;
        *nodes = order.into_iter().map(|node_index| std::mem::take(&mut nodes[node_index])).collect();
        Ok(missing)
    }

    /// Returns the names that the node's subgraphs capture.
    fn validate_node(&mut self, node: &mut NodeProto, opsets: &Opsets) -> Result<UndefinedNames> {
        self.add_node_count(1)?;
        let attributes = match self.validate_function(get_callee_key(node))? {
            Some(names) => Some(names),
            None => {
                let found =
                    self.record_unsupported(operators::find_operator(node, opsets), || node.describe_location());
                found.map(|(operator, _)| operator.iter_attribute_names().map(String::from).collect())
            }
        };
        let (mut missing, mut attribute_protos) = (UndefinedNames::new(), std::mem::take(&mut node.attribute));
        for attribute in &mut attribute_protos {
            if attributes.as_ref().is_some_and(|known| !known.contains(&attribute.name)) {
                let unknown = Error::new_invalid_model(format!("attribute {:?} is not supported", attribute.name));
                self.record_unsupported::<()>(Err(unknown), || node.describe_location());
            }
            attribute.t.iter_mut().try_for_each(|tensor| self.validate_tensor(tensor, || node.describe_location()))?;
            attribute
                .sparse_tensor
                .iter_mut()
                .try_for_each(|tensor| self.validate_sparse_tensor(tensor, || node.describe_location()))?;
            if let Some(subgraph) = &mut attribute.g {
                missing.append(&mut self.validate_graph(subgraph, opsets)?);
            }
        }
        node.attribute = attribute_protos;
        Ok(missing)
    }

    fn add_node_count(&mut self, nodes: usize) -> Result<()> {
        self.node_count += nodes;
        match self.node_count > MAX_NODES {
            true => Err(Error::new_invalid_model(format!("the model has more than the limit of {MAX_NODES} nodes"))),
            false => Ok(()),
        }
    }

    /// If the model defines this function, checks it once and gives the names of its attributes.
    fn validate_function(&mut self, key: FunctionKey) -> Result<Option<Vec<String>>> {
        if self.being_checked.contains(&key) {
            return Err(Error::new_invalid_model(format!("function {:?} calls itself", key.1)));
        }
        if let Some(mut function) = self.unchecked.remove(&key) {
            self.being_checked.insert(key.clone());
            let count_before = self.node_count;
            for tensor in function.attribute_proto.iter_mut().filter_map(|default| default.t.as_mut()) {
                self.validate_tensor(tensor, || format!("function {:?}", key.1))?;
            }
            let (defined, opsets) = (function.input.iter().cloned().collect(), Opsets::new(&function.opset_import));
            reject_undefined_names(self.validate_body(
                &mut function.node,
                &defined,
                function.output.iter(),
                &opsets,
            )?)?;
            self.being_checked.remove(&key);
            self.checked.insert(key.clone(), (function, self.node_count - count_before));
        } else if let Some((_, node_count)) = self.checked.get(&key) {
            self.add_node_count(*node_count)?;
        }
        Ok(self.checked.get(&key).map(|(function, _)| {
            function
                .attribute
                .iter()
                .chain(function.attribute_proto.iter().map(|default| &default.name))
                .cloned()
                .collect()
        }))
    }
}

/// A stable topological order of the nodes, or a node that is on a cycle.
fn sort_topologically(dependencies: &[BTreeSet<usize>]) -> std::result::Result<Vec<usize>, usize> {
    let mut users = vec![Vec::new(); dependencies.len()];
    for (node, producer_indices) in dependencies.iter().enumerate() {
        producer_indices.iter().for_each(|&dependency| users[dependency].push(node));
    }
    let mut pending_counts: Vec<usize> = dependencies.iter().map(BTreeSet::len).collect();
    let mut ready: BinaryHeap<Reverse<usize>> =
        (0..users.len()).filter(|&node| pending_counts[node] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(node)) = ready.pop() {
        order.push(node);
        for &user in &users[node] {
            pending_counts[user] -= 1;
            ready.extend((pending_counts[user] == 0).then_some(Reverse(user)));
        }
    }
    // Following blocked dependencies from a blocked node must reach a cycle.
    let is_blocked = |node: &usize| pending_counts[*node] > 0;
    let mut walk = std::iter::successors((0..users.len()).find(is_blocked), |&node| {
        dependencies[node].iter().copied().find(is_blocked)
    });
    let mut visited = FxHashSet::default();
    walk.find(|node| !visited.insert(*node)).map_or(Ok(order), Err)
}
