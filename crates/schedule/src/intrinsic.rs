use std::sync::Arc;

use tilery_ir::{Buffer, DType, Func, Instruction, Scalar, interpret, structural_equal};

use crate::Result;
use crate::error::bail;

/// The maximum element count of an intrinsic's parameter, which is a tile.
const MAX_TILE_ELEMENTS: i64 = 1 << 16;
const TRIAL_COUNT: u64 = 8;

/// Two functions with the same parameters and results: the pattern that `tensorize` matches, and its replacement.
///
/// One made from an [`Instruction`] also has that row's required features, throughput and emitter.
#[derive(Clone, Debug)]
pub struct Intrinsic {
    pub(crate) name: String,
    pub(crate) description: Arc<Func>,
    pub(crate) implementation: Arc<Func>,
}

impl Intrinsic {
    /// The equivalence of `description` and `implementation` is tested on random small integers, not proved.
    pub fn new(name: &str, description: Func, implementation: Func) -> Result<Intrinsic> {
        if let Some(intrinsic) = Instruction::find_by_name(name).map(Intrinsic::from) {
            // A trace stores an instruction like any other intrinsic, as its name and its two functions.
            if !structural_equal(&description, &intrinsic.description)
                || !structural_equal(&implementation, &intrinsic.implementation)
            {
                bail!(
                    InvalidArgument,
                    "{name} is the name of a hardware instruction with another definition; rename the intrinsic"
                );
            }
            return Ok(intrinsic);
        }
        let signature =
            |func: &Func| func.params.iter().map(|param| (param.dtype(), param.shape().to_vec())).collect::<Vec<_>>();
        if signature(&description) != signature(&implementation) {
            let (described, implemented) = (&description.params, &implementation.params);
            bail!(InvalidArgument, "{name} is described on {described:?}, but implemented on {implemented:?}");
        }
        let is_tile =
            |buffer: &Buffer| buffer.count_elements().as_const().is_some_and(|n| (1..=MAX_TILE_ELEMENTS).contains(&n));
        if !description.sizes.is_empty() || !implementation.sizes.is_empty() || !description.params.iter().all(is_tile)
        {
            bail!(
                InvalidArgument,
                "each parameter of {name} must have a constant shape of 1 to {MAX_TILE_ELEMENTS} elements"
            );
        }
        let outputs = |func: &Func| func.params.iter().map(|param| func.writes_buffer(param)).collect::<Vec<_>>();
        if !description.temps.is_empty() || outputs(&description) != outputs(&implementation) {
            bail!(
                InvalidArgument,
                "the description of {name} must write just the parameters that its implementation does"
            );
        }
        for seed in 0..TRIAL_COUNT {
            if run_on_random_inputs(name, &description, seed)? != run_on_random_inputs(name, &implementation, seed)? {
                bail!(InvalidArgument, "the implementation of {name} does not compute what its description does");
            }
        }
        Ok(Intrinsic { name: name.into(), description: description.into(), implementation: implementation.into() })
    }

    /// A warp's instruction for tensor cores: `C[16, 8] += A[16, k] * B[8, k]`, where `k` elements are 32 bytes. `A`
    /// and `B` are fragments and `C` is an accumulator, of float32 or int32. On a GPU, float32 operands are rounded to
    /// TF32.
    pub fn matrix_product(operand: DType) -> Result<Intrinsic> {
        match Instruction::find_matmul(operand) {
            Some(instruction) => Ok(instruction.into()),
            None => bail!(
                InvalidArgument,
                "tensor cores multiply float16, bfloat16, float32, int8 and uint8, not {operand}"
            ),
        }
    }

    /// The row of the instruction table, unless this is a user's intrinsic.
    pub fn get_instruction(&self) -> Option<&'static Instruction> {
        Instruction::find_by_name(&self.name)
    }
}

impl From<&Instruction> for Intrinsic {
    fn from(instruction: &Instruction) -> Intrinsic {
        Intrinsic {
            name: instruction.name.into(),
            description: instruction.build_description().into(),
            implementation: instruction.build_implementation().into(),
        }
    }
}

/// The parameters after a run on small integers, whose sums are exact in any order.
fn run_on_random_inputs(name: &str, func: &Func, seed: u64) -> Result<Vec<Vec<u8>>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut generate_array = |buffer: &Buffer| {
        let count = buffer.count_elements().constant_term() as usize;
        let mut bytes = vec![0; count * buffer.dtype().byte_width()];
        for element_index in 0..count {
            let value = random.i128(1..=3) * if random.bool() { 1 } else { -1 };
            Scalar::from_int(buffer.dtype(), value).write_element(&mut bytes, element_index);
        }
        bytes
    };
    let mut arrays: Vec<Vec<u8>> = func.params.iter().map(&mut generate_array).collect();
    match interpret(func, &mut arrays, &[]) {
        Ok(()) => Ok(arrays),
        Err(trap) => bail!(InvalidArgument, "function {} of {name} fails: {trap}", func.name),
    }
}
