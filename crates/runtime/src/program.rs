//! A compiled model as data: kernels, packed weights, and the steps that a run executes.
//!
//! A run has two tables. *Sizes* are integers: constants, extents read from values, and results of size instructions.
//! *Values* are the tensors and sequences that steps pass to each other. All other tensors live in the run's arena.

use std::ops::Range;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tilery_base::host::HostOp;
use tilery_base::signature::{Signature, Type};
use tilery_base::{DType, Target};

use crate::Error;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub target: Target,
    pub signature: Signature,
    /// The required inputs: the parameters of the last block.
    pub inputs: Vec<Input>,
    pub kernels: Vec<Kernel>,
    pub launches: Vec<Launch>,
    /// The last is the model itself. The others are its branches and loop bodies.
    pub blocks: Vec<Block>,
    /// The initial size table, which holds the constants.
    pub sizes: Vec<i64>,
    pub value_count: u32,
    /// Stored separately, so that they can be memory-mapped from a file.
    #[serde(skip)]
    pub weights: Bytes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SizeId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ValueId(pub u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Input {
    pub name: String,
    /// The contents that the program was specialized for.
    pub specialized_value: Option<Vec<u8>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kernel {
    /// See [`tilery_base::abi`], or for a GPU [`tilery_base::gpu`].
    pub object: Vec<u8>,
    pub check_messages: Vec<String>,
    /// Zero. The format keeps this byte, which is ignored when a program is loaded.
    reserved: u8,
}

impl Kernel {
    pub fn new(object: Vec<u8>, check_messages: Vec<String>) -> Kernel {
        Kernel { object, check_messages, reserved: 0 }
    }

    pub(crate) fn make_check_error(&self, check_index: usize) -> Error {
        self.check_messages.get(check_index).map_or_else(
            || Error::new_internal("a kernel reports the failure of an unknown runtime check"),
            Error::new_failed,
        )
    }
}

/// One call of a kernel.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub kernel: u32,
    pub buffers: Vec<StorageLocation>,
    pub sizes: Vec<SizeId>,
    /// An offset into the arena.
    pub workspace: SizeId,
    /// The model nodes that the kernel's runtime checks come from. Empty if it has no checks.
    pub origin: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StorageLocation {
    Weights(Range<usize>),
    Value(ValueId),
    /// An offset.
    Arena(SizeId),
    /// An index into the segment's output allocations.
    OutputAllocation(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Block {
    pub parameters: Binding,
    pub steps: Vec<Step>,
    pub results: Vec<ValueId>,
}

/// Stores values, binds sizes from their shapes, and then checks their remaining extents.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Binding {
    pub patterns: Vec<ValuePattern>,
    pub size_instructions: Vec<SizeInstruction>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ValuePattern {
    pub value: ValueId,
    pub value_type: Type,
    /// Empty for a sequence or an optional.
    pub extents: Vec<ExtentPattern>,
    /// The value's name and expected type, for error messages.
    pub name: String,
    pub expected: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ExtentPattern {
    Binds(SizeId),
    Equals(SizeId),
}

/// Executes `size_instructions` and `action`, then drops the values that no later step uses.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    pub size_instructions: Vec<SizeInstruction>,
    pub action: Action,
    pub last_uses: Vec<ValueId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Action {
    Kernels(Segment),
    /// Creates a tensor over existing bytes.
    View {
        source: StorageLocation,
        tensor: TensorDefinition,
    },
    /// Stops the run if `condition` is zero.
    Require {
        condition: SizeId,
        kind: Requirement,
        message: String,
    },
    /// A host operation for one of the model's nodes.
    Node {
        origin: String,
        operation: Operation,
        inputs: Vec<ValueId>,
        results: Binding,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Requirement {
    /// The compiler assumed the condition of the inputs.
    Assumed,
    /// The compiler speculated on data-dependent sizes.
    Speculated,
    /// The model is undefined unless the condition holds.
    Mandatory,
}

/// These mirror the host actions of the compiler's graph. Branches and bodies are block indices.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    ReadSizes(Vec<SizeId>),
    Host(HostOp),
    If {
        then: u32,
        otherwise: u32,
    },
    Loop {
        body: u32,
        carried_count: usize,
        /// The type and shape of each scan output after zero iterations.
        empty_scan_outputs: Vec<(DType, Vec<SizeId>)>,
    },
}

/// Kernels that run one after another, with all their sizes known at the start.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    /// The tensors that outlive the segment.
    pub output_allocations: Vec<OutputAllocation>,
    pub launches: Range<usize>,
    pub arena_bytes: SizeId,
    /// For each thread.
    pub scratch_bytes: SizeId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputAllocation {
    pub tensor: TensorDefinition,
    /// The index of the model output that aliases this tensor, so that it can be written to the caller's buffer.
    pub output_index: Option<u32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TensorDefinition {
    pub value: ValueId,
    pub dtype: DType,
    pub shape: Vec<SizeId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SizeInstruction {
    pub result: SizeId,
    pub op: SizeOp,
    pub operands: [SizeId; 2],
}

/// Division rounds down. A comparison returns one or zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum SizeOp {
    Add,
    Mul,
    Div,
    Mod,
    Min,
    Max,
    Equal,
    GreaterEqual,
    /// The first operand, which must be at least the second.
    AssertGreaterEqual,
}

impl SizeOp {
    /// Returns `None` on overflow, on division by zero, and if [`SizeOp::AssertGreaterEqual`] fails.
    pub fn apply_checked(self, a: i64, b: i64) -> Option<i64> {
        match self {
            SizeOp::Add => a.checked_add(b),
            SizeOp::Mul => a.checked_mul(b),
            SizeOp::Div => Some(a.checked_div(b)? - i64::from(a % b != 0 && (a < 0) != (b < 0))),
            SizeOp::Mod => a.checked_sub(SizeOp::Div.apply_checked(a, b)?.checked_mul(b)?),
            SizeOp::Min => Some(a.min(b)),
            SizeOp::Max => Some(a.max(b)),
            SizeOp::Equal => Some((a == b).into()),
            SizeOp::GreaterEqual => Some((a >= b).into()),
            SizeOp::AssertGreaterEqual => (a >= b).then_some(a),
        }
    }
}
