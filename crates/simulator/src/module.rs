//! PTX, decoded for execution.

use rustc_hash::FxHashMap;

use crate::counters::InstructionClass;
use crate::error::ParseError;
use crate::memory::AccessKind;
use crate::registers::{Register, RegisterOp};
use crate::types::Type;
use crate::{decode, syntax};

pub struct Module {
    pub(crate) text: String,
    /// The contents of the `.global` and `.const` arrays, which kernels may only read.
    pub(crate) arrays: Vec<Vec<u8>>,
    pub(crate) kernels: FxHashMap<String, Kernel>,
}

impl Module {
    pub fn parse(ptx: &str) -> Result<Module, ParseError> {
        let source = syntax::parse_ptx(ptx)?;
        let kernels =
            source.entries.iter().map(|entry| Ok((entry.name.to_owned(), decode::decode_kernel(&source, entry)?)));
        let kernels = kernels.collect::<Result<_, _>>()?;
        let arrays = source.arrays.into_iter().map(|array| array.bytes).collect();
        Ok(Module { text: ptx.to_owned(), arrays, kernels })
    }

    /// Returns the parameter count of `entry`, or `None` if there is no such entry.
    pub fn get_parameter_count(&self, entry: &str) -> Option<usize> {
        self.kernels.get(entry).map(|kernel| kernel.parameter_count)
    }
}

pub struct Kernel {
    pub parameter_count: usize,
    pub required_threads: Option<u64>,
    pub max_threads: Option<u64>,
    pub local_bytes: usize,
    pub row_count: u32,
    /// The registers that no instruction writes.
    pub presets: Vec<(Register, Preset)>,
    /// The last one exits.
    pub instructions: Vec<Instruction>,
    /// The scheduling rank of each instruction. In a diverged warp, the lane group of the lowest rank runs first.
    pub ranks: Vec<u32>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Preset {
    Constant(u64),
    Parameter(usize),
    /// The address of one of the module's arrays.
    Array(usize),
    ThreadIndex,
    LaneIndex,
    WarpIndex,
    ThreadCount,
    BlockIndex,
    BlockCount,
    SharedBytes,
}

pub struct Instruction {
    pub line: u32,
    pub class: InstructionClass,
    pub guard: Option<Predicate>,
    pub op: Op,
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub register: Register,
    pub negated: bool,
}

pub enum Op {
    Compute(RegisterOp),
    Memory(Box<MemoryOp>),
    /// Waits for the lanes that `members` names, or for all 32.
    Collective {
        members: Option<Register>,
        op: Box<Collective>,
    },
    Barrier,
    /// A point where diverged lanes may reconverge.
    Label,
    Branch(usize),
    BranchTable(Register, Box<[usize]>),
    Exit,
    Trap,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StateSpace {
    Generic,
    /// Includes the constant space.
    Global,
    Shared,
    Local,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: StateSpace,
    pub base: Register,
    pub offset: i64,
}

pub enum MemoryOp {
    /// LLVM widens loads over bytes that a kernel may not access, so only the `used_elements` of those are checked.
    Load {
        source: Address,
        access: AccessKind,
        ty: Type,
        destinations: Vec<Register>,
        used_elements: Option<Vec<usize>>,
    },
    Store {
        destination: Address,
        access: AccessKind,
        ty: Type,
        sources: Vec<Register>,
    },
    /// Reads only `source_bytes`, and fills the rest with zeros.
    CopyAsync {
        destination: Address,
        source: Address,
        bytes: usize,
        source_bytes: Register,
    },
    Commit,
    /// Waits for all but this many of the most recent groups.
    Wait(u32),
    WaitAll,
}

pub enum Collective {
    Sync,
    Shuffle {
        mode: Shuffle,
        destination: Register,
        in_range: Option<Register>,
        value: Register,
        lane: Register,
        bounds: Register,
    },
    Vote {
        mode: Vote,
        destination: Register,
        predicate: Predicate,
    },
    LoadMatrix {
        source: Address,
        transposed: bool,
        destinations: Vec<Register>,
    },
    Mma(MmaOp),
}

#[derive(Clone, Copy)]
pub enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

#[derive(Clone, Copy)]
pub enum Vote {
    All,
    Any,
    Uniform,
    Ballot,
}

/// `mma.m16n8k*`: d = a × b + c.
pub struct MmaOp {
    pub a_type: Type,
    pub b_type: Type,
    pub saturate: bool,
    pub d: Vec<Register>,
    pub a: Vec<Register>,
    pub b: Vec<Register>,
    pub c: Vec<Register>,
}
