//! The program of one block. All its threads execute the same nodes.

use tilery_base::gpu::WARP_SIZE;
use tilery_ir::analysis::{collect_read_buffers, collect_written_buffers};
use tilery_ir::{BinaryOp, Buffer, Constraints, Dimension, Index, Instruction, Loop, Stmt, Var};

/// One value for each of the axes x, y and z.
pub type PerAxis<T> = [T; 3];

pub const AXES: PerAxis<Dimension> = [Dimension::X, Dimension::Y, Dimension::Z];

#[derive(Clone)]
pub enum Node {
    Phase(Phase),
    /// A loop, branch or binding that is uniform across threads. The header's own bodies are empty.
    Uniform(Stmt, [Vec<Node>; 2]),
    /// Reduces `partial`, a single element, over the threads along `axes`, and broadcasts the result.
    AllReduce {
        partial: Buffer,
        op: BinaryOp,
        axes: PerAxis<bool>,
    },
    Barrier,
    /// Ends a group of asynchronous copies.
    Commit,
    /// Waits until at most this many of the thread's copy groups are pending.
    Wait(i64),
}

/// Statements in which no thread accesses what another writes.
#[derive(Clone)]
pub struct Phase {
    pub stmts: Vec<Stmt>,
    /// The thread axes that the phase is parallel along. Along any other axis it logically runs once.
    pub parallel_axes: PerAxis<bool>,
    pub mode: StoreMode,
}

/// The instruction that the stores of a phase represent. All but the first two are warp-collective.
#[derive(Clone, Copy, PartialEq)]
pub enum StoreMode {
    Regular,
    /// A copy that may complete as late as the next [`Node::Wait`].
    Async,
    /// The value comes from the lane whose index differs in these bits.
    Shuffle(i64),
    /// Fills the four words of the buffer from four 8×16-byte matrices. Each lane's value starts one of their rows.
    LoadMatrices {
        transposed: bool,
    },
    /// `c[0] = c[0] + a[0] * b[0]`, for all of a 16×8 tile whose fragments are these buffers.
    Mma(&'static Instruction),
}

pub struct ThreadBlock {
    pub vars: PerAxis<Var>,
    pub extents: PerAxis<i64>,
}

impl ThreadBlock {
    pub fn count_threads(&self) -> i64 {
        self.extents.iter().fold(1, |count, extent| count.saturating_mul(*extent))
    }

    pub fn get_thread_index(&self, axis: usize) -> Index {
        if self.extents[axis] == 1 { Index::ZERO } else { (&self.vars[axis]).into() }
    }

    pub fn bind_thread_vars(&self, constraints: &mut Constraints) {
        (0..3).for_each(|axis| constraints.bind_var(&self.vars[axis], &self.extents[axis].into()));
    }

    /// The lane count of every warp, if it is the same for all.
    pub fn get_uniform_lane_count(&self) -> Option<i64> {
        let (count, warp) = (self.count_threads(), WARP_SIZE as i64);
        (count < warp || count % warp == 0).then_some(count.min(warp))
    }

    /// Converts `nodes` to statements inside a loop for each thread axis, z outermost.
    pub fn wrap_in_thread_loops(&self, nodes: &[Node]) -> Vec<Stmt> {
        let wrap =
            |body, axis: usize| vec![Loop::new_serial(self.vars[axis].clone(), self.extents[axis].into(), body).into()];
        (0..3).fold(to_stmts(nodes), wrap)
    }
}

impl Node {
    /// Creates a phase that every thread executes.
    pub fn new_parallel_phase(mode: StoreMode, stmts: Vec<Stmt>) -> Node {
        Node::Phase(Phase { stmts, parallel_axes: [true; 3], mode })
    }

    pub fn new_loop(header: Loop, body: Vec<Node>) -> Node {
        Node::Uniform(Loop { body: Vec::new(), ..header }.into(), [body, Vec::new()])
    }

    pub fn map_bodies(&self, map: &mut impl FnMut(&[Node]) -> Vec<Node>) -> Node {
        match self {
            Node::Uniform(header, bodies) => Node::Uniform(header.clone(), bodies.each_ref().map(|body| map(body))),
            _ => self.clone(),
        }
    }
}

/// Maps each statement of each phase, and each header.
pub fn map_stmts(nodes: &[Node], map: &impl Fn(&Stmt) -> Stmt) -> Vec<Node> {
    let mapped = |node: &Node| match node {
        Node::Phase(phase) => Node::Phase(Phase { stmts: phase.stmts.iter().map(map).collect(), ..*phase }),
        Node::Uniform(header, bodies) => Node::Uniform(map(header), bodies.each_ref().map(|body| map_stmts(body, map))),
        _ => node.clone(),
    };
    nodes.iter().map(mapped).collect()
}

pub fn map_phases(nodes: &[Node], map: &impl Fn(&Phase) -> Phase) -> Vec<Node> {
    let mapped = |node: &Node| match node {
        Node::Phase(phase) => Node::Phase(map(phase)),
        _ => node.map_bodies(&mut |body| map_phases(body, map)),
    };
    nodes.iter().map(mapped).collect()
}

pub fn collect_phases(nodes: &[Node]) -> Vec<&Phase> {
    let mut phases = Vec::new();
    for node in nodes {
        match node {
            Node::Phase(phase) => phases.push(phase),
            Node::Uniform(_, bodies) => phases.extend(bodies.iter().flat_map(|body| collect_phases(body))),
            _ => {}
        }
    }
    phases
}

/// The statements that one thread executes, for analyses.
pub fn to_stmts(nodes: &[Node]) -> Vec<Stmt> {
    let stmts = |node: &Node| match node {
        Node::Phase(phase) => phase.stmts.clone(),
        Node::Uniform(header, bodies) => {
            let mut bodies = bodies.iter();
            vec![header.map_bodies(&mut |_| bodies.next().map_or_else(Vec::new, |body| to_stmts(body)))]
        }
        _ => Vec::new(),
    };
    nodes.iter().flat_map(stmts).collect()
}

pub fn find_read_buffers(stmts: &[Stmt]) -> Vec<Buffer> {
    deduplicate_buffers(stmts.iter().flat_map(collect_read_buffers))
}

pub fn find_written_buffers(stmts: &[Stmt]) -> Vec<Buffer> {
    deduplicate_buffers(stmts.iter().flat_map(collect_written_buffers))
}

pub fn find_accessed_buffers(stmts: &[Stmt]) -> Vec<Buffer> {
    deduplicate_buffers(find_read_buffers(stmts).into_iter().chain(find_written_buffers(stmts)))
}

fn deduplicate_buffers(buffers: impl Iterator<Item = Buffer>) -> Vec<Buffer> {
    let mut buffers: Vec<Buffer> = buffers.collect();
    buffers.sort();
    buffers.dedup();
    buffers
}
