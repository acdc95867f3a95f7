use crate::{DType, Expr, ExprKind, Local, Scalar};

/// An associative and commutative way to combine values, up to rounding.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Reducer {
    Sum,
    Product,
    Min,
    Max,
    /// `combined` is written in terms of `operands`.
    Custom {
        identity: Scalar,
        operands: [Local; 2],
        combined: Expr,
    },
}

impl Reducer {
    pub fn new_custom(identity: Scalar, combine: impl FnOnce(Expr, Expr) -> Expr) -> Reducer {
        let operands = ["a", "b"].map(|name| Local::new(name, identity.dtype()));
        let combined = combine(operands[0].clone().into(), operands[1].clone().into());
        Reducer::Custom { identity, operands, combined }
    }

    /// The result of an empty reduction.
    pub fn get_identity(&self, dtype: DType) -> Scalar {
        match self {
            Reducer::Sum => Scalar::from_int(dtype, 0),
            Reducer::Product => Scalar::from_int(dtype, 1),
            Reducer::Min => Scalar::max_value(dtype),
            Reducer::Max => Scalar::min_value(dtype),
            Reducer::Custom { identity, .. } => *identity,
        }
    }

    pub fn combine(&self, accumulator: &Expr, value: &Expr) -> Expr {
        match self {
            Reducer::Sum => accumulator + value,
            Reducer::Product => accumulator * value,
            Reducer::Min => accumulator.min(value),
            Reducer::Max => accumulator.max(value),
            Reducer::Custom { operands, combined, .. } => combined.replace_nodes(&mut |node| match node.kind() {
                ExprKind::Local(local) if *local == operands[0] => Some(accumulator.clone()),
                ExprKind::Local(local) if *local == operands[1] => Some(value.clone()),
                _ => None,
            }),
        }
    }
}
