//! Read-only queries on a schedule's function.

use tilery_ir::analysis::{collect_read_buffers, collect_written_buffers, get_stmt_at_path};
use tilery_ir::{Block, BlockId, Buffer, Func, Index, Loop, Stmt, Var};

use crate::error::bail;
use crate::tree::{self, Path, as_block, as_loop, find_block, find_loop};
use crate::{Result, Schedule};

impl Schedule {
    /// The block that represents the whole body. Only queries and `annotate` accept it.
    pub fn root_block(&self) -> BlockId {
        BlockId::get_root()
    }

    /// Every block but the root, in program order.
    pub fn all_blocks(&self) -> Vec<BlockId> {
        self.filter_blocks(|_| true)
    }

    /// The blocks that contain no other block, in program order.
    pub fn leaf_blocks(&self) -> Vec<BlockId> {
        self.filter_blocks(|block| find_outermost_blocks(block.init.iter().chain(&block.body)).is_empty())
    }

    /// Every loop, in program order.
    pub fn all_loops(&self) -> Vec<Var> {
        let mut loops = Vec::new();
        self.func.walk(&mut |stmt| loops.extend(as_loop(stmt).map(|found| found.var.clone())));
        loops
    }

    /// The parameters, then the temporaries.
    pub fn buffers(&self) -> Vec<Buffer> {
        self.func.params.iter().chain(&self.func.temps).cloned().collect()
    }

    /// The only block with this name.
    pub fn get_block(&self, name: &str) -> Result<BlockId> {
        match &self.filter_blocks(|block| block.name == name)[..] {
            [only] => Ok(only.clone()),
            [] if name == "root" => Ok(BlockId::get_root()),
            [] => {
                let mut names = Vec::new();
                self.func.walk(&mut |stmt| names.extend(as_block(stmt).map(|block| &block.name)));
                bail!(InvalidHandle, "no block is named {name:?}; the function has {names:?}")
            }
            [first, rest @ ..] => {
                let message = format!("{} blocks are named {name:?}; select one from all_blocks", rest.len() + 1);
                Err(crate::ErrorKind::InvalidHandle
                    .with_message(message)
                    .with_location(first)
                    .with_step("get_block", &self.func))
            }
        }
    }

    /// The loops around a block, outermost first, up to the block that holds it.
    pub fn get_loops(&self, block: &BlockId) -> Result<Vec<Var>> {
        let path = self.find_block_path(block)?;
        let around = tree::get_ancestors(&self.func, &path, tree::find_scope_path(&self.func, &path).len());
        Ok(around.into_iter().filter_map(as_loop).map(|found| found.var.clone()).collect())
    }

    pub fn lookup_block(&self, block: &BlockId) -> Result<&Block> {
        Ok(find_block(&self.func, block)?.1)
    }

    pub fn get_loop(&self, var: &Var) -> Result<&Loop> {
        Ok(find_loop(&self.func, var)?.1)
    }

    pub fn extent(&self, var: &Var) -> Result<Index> {
        Ok(self.get_loop(var)?.extent.clone())
    }

    /// The outermost blocks inside a block.
    pub fn get_child_blocks(&self, block: &BlockId) -> Result<Vec<BlockId>> {
        let path = self.find_block_path(block)?;
        Ok(find_blocks_in_scope(&self.func, &path).into_iter().map(|(_, block)| block.id.clone()).collect())
    }

    /// The outermost blocks inside a loop.
    pub fn blocks_under(&self, var: &Var) -> Result<Vec<BlockId>> {
        Ok(find_outermost_blocks(self.get_loop(var)?.body.iter()))
    }

    /// The earlier blocks of the same scope that write what this one reads.
    pub fn get_producers(&self, block: &BlockId) -> Result<Vec<BlockId>> {
        let read = self.reads(block)?;
        self.filter_sibling_blocks(block, std::cmp::Ordering::Less, |other| {
            collect_written_buffers(other).iter().any(|buffer| read.contains(buffer))
        })
    }

    /// The later blocks of the same scope that read what this one writes.
    pub fn get_consumers(&self, block: &BlockId) -> Result<Vec<BlockId>> {
        let written = self.writes(block)?;
        let reads_it = |other: &Stmt| collect_read_buffers(other).iter().any(|buffer| written.contains(buffer));
        self.filter_sibling_blocks(block, std::cmp::Ordering::Greater, reads_it)
    }

    /// The blocks of the root that write a parameter.
    pub fn get_output_blocks(&self) -> Vec<BlockId> {
        let is_output = |path: &Path| {
            collect_written_buffers(get_stmt_at_path(&self.func.body, path))
                .iter()
                .any(|buffer| self.func.params.contains(buffer))
        };
        let blocks = find_blocks_in_scope(&self.func, &[]).into_iter();
        blocks.filter(|(path, _)| is_output(path)).map(|(_, block)| block.id.clone()).collect()
    }

    /// The buffers that a block reads, as `cache_read` numbers them.
    pub fn reads(&self, block: &BlockId) -> Result<Vec<Buffer>> {
        Ok(collect_block_inputs(&self.get_block_stmt(block)?))
    }

    /// The buffers that a block writes, as `cache_write` numbers them.
    pub fn writes(&self, block: &BlockId) -> Result<Vec<Buffer>> {
        Ok(collect_written_buffers(&self.get_block_stmt(block)?))
    }

    fn find_block_path(&self, block: &BlockId) -> Result<Path> {
        if *block == BlockId::get_root() { Ok(Path::new()) } else { Ok(find_block(&self.func, block)?.0) }
    }

    fn get_block_stmt(&self, block: &BlockId) -> Result<Stmt> {
        match &self.find_block_path(block)?[..] {
            [] => Ok(Block::new("root", Vec::new(), Vec::new(), self.func.body.clone()).into()),
            path => Ok(get_stmt_at_path(&self.func.body, path).clone()),
        }
    }

    fn filter_blocks(&self, predicate: impl Fn(&Block) -> bool) -> Vec<BlockId> {
        let mut found = Vec::new();
        self.func.walk(&mut |stmt| {
            found.extend(as_block(stmt).filter(|candidate| predicate(candidate)).map(|block| block.id.clone()))
        });
        found
    }

    fn filter_sibling_blocks(
        &self,
        block: &BlockId,
        side: std::cmp::Ordering,
        predicate: impl Fn(&Stmt) -> bool,
    ) -> Result<Vec<BlockId>> {
        let block_path = self.find_block_path(block)?;
        let mut blocks = find_blocks_in_scope(&self.func, tree::find_scope_path(&self.func, &block_path));
        blocks.retain(|(path, _)| {
            !block_path.is_empty()
                && path.cmp(&block_path) == side
                && predicate(get_stmt_at_path(&self.func.body, path))
        });
        Ok(blocks.into_iter().map(|(_, block)| block.id.clone()).collect())
    }
}

/// The buffers that a block reads, in program order, without the accumulators that its init initializes.
pub(crate) fn collect_block_inputs(stmt: &Stmt) -> Vec<Buffer> {
    let accumulators: Vec<Buffer> =
        as_block(stmt).iter().flat_map(|block| &block.init).flat_map(collect_written_buffers).collect();
    collect_read_buffers(stmt).into_iter().filter(|buffer| !accumulators.contains(buffer)).collect()
}

/// The outermost blocks inside the statement at `scope`, or in the whole function for an empty path.
pub(crate) fn find_blocks_in_scope<'a>(func: &'a Func, scope: &[usize]) -> Vec<(Path, &'a Block)> {
    let mut found = Vec::new();
    tree::visit_stmts(func, &mut |path, stmt| match as_block(stmt) {
        _ if path.len() <= scope.len() => scope.starts_with(path),
        Some(block) => {
            found.push((path.to_vec(), &**block));
            false
        }
        None => true,
    });
    found
}

fn find_outermost_blocks<'a>(stmts: impl Iterator<Item = &'a Stmt>) -> Vec<BlockId> {
    let (mut found, mut pending) = (Vec::new(), stmts.collect::<Vec<_>>());
    while let Some(stmt) = pending.pop() {
        match stmt {
            Stmt::Block(block) => found.push(block.id.clone()),
            _ => pending.extend(stmt.iter_children()),
        }
    }
    found.reverse();
    found
}
