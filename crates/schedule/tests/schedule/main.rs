mod fuzz;
mod kernels;
mod loops;
mod placement;
mod reductions;
mod storage;
mod support;
mod traces;
