pub use tilery_base::signature::Type;
use tilery_ir::Var;
use tilery_ir::te::Tensor;

/// An input or output of a graph or a host step.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    Tensor(Tensor),
    Container(Container),
}

/// A sequence or an optional. It is always a graph's input or a host step's result, and only host steps access its
/// contents.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Container {
    /// Gives the container its name and identity. It never appears in an index.
    pub id: Var,
    pub kind: Type,
}

impl Container {
    pub fn new(name: &str, kind: Type) -> Container {
        Container { id: Var::new(name), kind }
    }
}

impl Value {
    pub fn as_tensor(&self) -> Option<&Tensor> {
        if let Value::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub fn get_type(&self) -> Type {
        match self {
            Value::Tensor(tensor) => {
                Type { dtype: tensor.dtype(), rank: Some(tensor.rank()), sequence: false, optional: false }
            }
            Value::Container(container) => container.kind,
        }
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Value {
        Value::Tensor(tensor)
    }
}

impl From<Container> for Value {
    fn from(container: Container) -> Value {
        Value::Container(container)
    }
}
