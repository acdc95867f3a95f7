//! Einstein summation, as a chain of contractions of two operands each.

use std::collections::BTreeMap;

use tilery_ir::Index;
use tilery_ir::te::{Reducer, Tensor};

use crate::broadcast::BroadcastMap;
use crate::shape::{ensure_numeric, ensure_same_type};
use crate::{Result, SizeAnalyzer, bail, broadcast_shape, cast, cast_to_accumulator, ensure};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis under an ellipsis, by its distance from the last such axis, negated.
    Ellipsis(isize),
    Letter(char),
}

struct Operand {
    tensor: Tensor,
    labels: Vec<Label>,
}

/// The labels of one term, whose ellipsis stands for `ellipsis_rank(number of letters)` axes.
fn parse_labels(term: &str, ellipsis_rank: impl FnOnce(usize) -> usize) -> Result<Vec<Label>> {
    let (before, after, ellipsis_axis_count) = match term.split_once("...") {
        Some((before, after)) => (before, after, ellipsis_rank(before.len() + after.len())),
        None => (term, "", 0),
    };
    ensure!(
        before.chars().chain(after.chars()).all(|c| c.is_ascii_alphabetic()),
        "{term:?} is not letters and one ellipsis"
    );
    let ellipsis = (1 - ellipsis_axis_count as isize..=0).map(Label::Ellipsis);
    Ok(before.chars().map(Label::Letter).chain(ellipsis).chain(after.chars().map(Label::Letter)).collect())
}

/// The sum of products that `equation`, such as `"bij,bjk->bik"`, describes in NumPy's notation.
pub fn einsum(sizes: &dyn SizeAnalyzer, equation: &str, tensors: &[Tensor]) -> Result<Tensor> {
    let equation = equation.replace(' ', "");
    let (terms, result) = equation.split_once("->").map_or((&*equation, None), |(terms, result)| (terms, Some(result)));
    ensure!(terms.split(',').count() == tensors.len(), "{equation:?} does not have {} operands", tensors.len());
    ensure_same_type(tensors)?;
    ensure_numeric(&tensors[0])?;

    let mut operands = Vec::new();
    let (mut extents, mut uses) = (BTreeMap::<Label, Index>::new(), BTreeMap::<Label, usize>::new());
    for (term, tensor) in terms.split(',').zip(tensors) {
        let labels = parse_labels(term, |letters| tensor.rank().saturating_sub(letters))?;
        ensure!(labels.len() == tensor.rank(), "{term:?} does not describe shape {:?}", tensor.shape());
        for (&label, extent) in labels.iter().zip(tensor.shape()) {
            let known = extents.remove(&label).unwrap_or(Index::ONE);
            extents.insert(label, broadcast_shape(sizes, &[known], std::slice::from_ref(extent))?.remove(0));
            *uses.entry(label).or_default() += 1;
        }
        operands.push(Operand { tensor: cast_to_accumulator(tensor), labels });
    }
    let is_ellipsis = |label: &Label| matches!(label, Label::Ellipsis(_));
    let output_labels = match result {
        Some(term) => parse_labels(term, |_| uses.keys().filter(|label| is_ellipsis(label)).count())?,
        None => uses.keys().copied().filter(|label| is_ellipsis(label) || uses[label] == 1).collect(),
    };
    for (index, label) in output_labels.iter().enumerate() {
        let is_valid = uses.contains_key(label) && !output_labels[..index].contains(label);
        ensure!(is_valid, "each letter of the result of {equation:?} must be there once, and come from an operand");
    }

    let mut pending = Vec::new();
    let count = operands.len();
    for (index, operand) in operands.into_iter().enumerate() {
        operand.labels.iter().for_each(|label| *uses.entry(*label).or_default() -= 1);
        pending.push(operand);
        if index + 1 == count {
            return Ok(cast(&contract_operands(sizes, &pending, output_labels, &extents).tensor, tensors[0].dtype()));
        }
        if pending.len() == 2 {
            let is_present = |label: &Label| pending.iter().any(|operand| operand.labels.contains(label));
            let needed = uses
                .keys()
                .copied()
                .filter(|label| is_present(label) && (uses[label] > 0 || output_labels.contains(label)));
            pending = vec![contract_operands(sizes, &pending, needed.collect(), &extents)];
        }
    }
    bail!("there are no operands")
}

/// The product of one or two operands, summed over every label that is not `kept`.
fn contract_operands(
    sizes: &dyn SizeAnalyzer,
    operands: &[Operand],
    kept: Vec<Label>,
    extents: &BTreeMap<Label, Index>,
) -> Operand {
    let is_summed = |label: &Label| !kept.contains(label) && operands.iter().any(|x| x.labels.contains(label));
    let summed: Vec<Label> = extents.keys().copied().filter(is_summed).collect();
    let shape = |labels: &[Label]| labels.iter().map(|label| extents[label].clone()).collect::<Vec<_>>();
    let tensor = Tensor::reduce("einsum", &shape(&kept), Reducer::Sum, &shape(&summed), |output_indices, point| {
        let indices: BTreeMap<&Label, &Index> =
            kept.iter().zip(output_indices).chain(summed.iter().zip(point)).collect();
        let read = |Operand { tensor, labels }: &Operand| {
            let operand_indices: Vec<Index> = labels.iter().map(|label| indices[label].clone()).collect();
            tensor.at(BroadcastMap::new(sizes, tensor.shape(), &shape(labels)).map_indices(&operand_indices))
        };
        operands[1..].iter().fold(read(&operands[0]), |product, operand| product * read(operand))
    });
    Operand { tensor, labels: kept }
}
