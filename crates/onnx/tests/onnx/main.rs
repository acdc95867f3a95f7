//! The graphs that the importer makes. What they compute is tested from Python, on compiled code.

mod build;

use std::path::Path;

use build::{Extent::*, build_ints_constant, build_model, build_node};
use bytes::Bytes;
use prost::Message;
use tilery_graph::{Action, Graph, Specialization};
use tilery_ir::te::{Tensor, sort_topologically};
use tilery_onnx::proto::{GraphProto, TensorProto};

fn get_first_output(graph: &Graph) -> Tensor {
    graph.outputs[0].value.as_tensor().unwrap().clone()
}

#[test]
fn equal_sizes_are_unified_and_shape_arithmetic_is_folded() {
    let nodes = vec![
        build_node("Add", &["x", "other"], "sum"),
        build_node("Shape", &["other"], "shape"),
        build_ints_constant("zero", &[0]),
        build_ints_constant("rest", &[-1]),
        build_node("Gather", &["shape", "zero"], "batch"),
        build::with_integer_attribute(build_node("Concat", &["batch", "rest"], "new_shape"), "axis", 0),
        build_node("Reshape", &["sum", "new_shape"], "y"),
    ];
    let shape = [Dynamic, Dynamic, Static(4)];
    let graph = build_model(&[("x", &shape), ("other", &shape)], nodes).import(&Specialization::default()).unwrap();
    let [x, other] = [0, 1].map(|index| graph.inputs[index].value.as_tensor().unwrap().shape().to_vec());
    assert_eq!(x, other);
    assert_eq!(get_first_output(&graph).shape(), [x[0].clone(), &x[1] * 4]);
    assert!(graph.steps.is_empty() && graph.assumptions.is_empty());
    let origins: Vec<String> =
        sort_topologically(&[get_first_output(&graph)], |_| false).iter().map(|x| x.origins().join("")).collect();
    assert_eq!(origins, ["", "", "Add_sum", "Reshape_y"]);
}

#[test]
fn disabled_speculation_makes_no_assumptions_on_data() {
    let nodes = vec![
        build_node("NonZero", &["a"], "i"),
        build_node("NonZero", &["b"], "j"),
        build_node("Add", &["i", "j"], "y"),
    ];
    let model = build_model(&[("a", &[Static(4)]), ("b", &[Static(4)])], nodes);
    for disable_speculation in [false, true] {
        let graph = model.import(&Specialization { disable_speculation, ..Specialization::default() }).unwrap();
        assert!(
            matches!(graph.steps[2].action, Action::Require { is_speculation, .. } if is_speculation != disable_speculation)
        );
    }
}

#[test]
fn equal_nodes_are_built_once() {
    let nodes = vec![
        build_node("NonZero", &["a"], "i"),
        build_node("NonZero", &["a"], "j"),
        build_node("Add", &["i", "j"], "y"),
    ];
    assert_eq!(build_model(&[("a", &[Dynamic])], nodes).import(&Specialization::default()).unwrap().steps.len(), 1);
}

#[test]
fn long_chain_does_not_overflow_stack() {
    const LENGTH: usize = 30_000;
    let name = |index: usize| if index == LENGTH { "y".into() } else { format!("v{index}") };
    // Each node reads the previous one twice, and the chain is listed in reverse order.
    let step = |index: usize| build_node("Add", &[&name(index), &name(index)], &name(index + 1));
    for shape in [[Static(1)], [Dynamic]] {
        let model = build_model(&[("v0", &shape)], (0..LENGTH).rev().map(step).collect());
        let graph = model.import(&Specialization::default()).unwrap();
        assert_eq!(sort_topologically(&[get_first_output(&graph)], |_| false).len(), LENGTH + 1);
    }
}

#[test]
fn extent_expressions_stay_small_after_repeated_slices() {
    let mut nodes = vec![
        build_ints_constant("start", &[2]),
        build_ints_constant("end", &[-2]),
        build_ints_constant("axis", &[0]),
        build_ints_constant("step", &[3]),
    ];
    for index in 0..60 {
        let [from, cut, to] = [format!("v{index}"), format!("cut{index}"), format!("v{}", index + 1)];
        nodes.push(build_node("Slice", &[&from, "start", "end", "axis", "step"], &cut));
        nodes.push(build::with_integer_attribute(build_node("Concat", &[&from, &cut], &to), "axis", 0));
    }
    nodes.push(build_node("Neg", &["v60"], "y"));
    let graph = build_model(&[("v0", &[Dynamic])], nodes).import(&Specialization::default()).unwrap();
    assert!(get_first_output(&graph).shape()[0].count_atoms() < 50);
}

#[test]
fn decoded_weights_are_slices_of_the_file() {
    let tensor = TensorProto { raw_data: vec![7; 64].into(), ..TensorProto::default() };
    let file = Bytes::from(GraphProto { initializer: vec![tensor], ..GraphProto::default() }.encode_to_vec());
    let weights = &GraphProto::decode(file.clone()).unwrap().initializer[0].raw_data;
    assert!(file.as_ptr_range().contains(&weights.as_ptr()));
}

#[test]
fn operator_docs_match_registry() {
    let page = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/operators.md");
    let text = std::fs::read_to_string(&page).unwrap();
    let expected = format!("{}{}", &text[..text.find("\n## Domain").unwrap()], tilery_onnx::format_operator_table());
    if std::env::var_os("TILERY_UPDATE_DOCS").is_some() {
        std::fs::write(&page, expected).unwrap();
    } else {
        assert!(text == expected, "docs/operators.md is stale; run this test with TILERY_UPDATE_DOCS=1");
    }
}
