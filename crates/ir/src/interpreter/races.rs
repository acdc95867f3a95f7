//! Finds races among the iterations of one concurrent loop on one buffer, while they run in order.
//!
//! It is a race if an iteration reads what an earlier one wrote. It is also one if an iteration changes what an earlier
//! one accessed, unless the buffer is private: a temporary of the loop with no upward-exposed read.

/// Iterations are numbered from one over all executions of the loop, so that a new execution need not clear anything.
#[derive(Clone, Copy, Default)]
pub struct AccessHistory {
    first_access: u64,
    last_write: u64,
}

pub struct RaceDetector {
    elements: Vec<AccessHistory>,
    first_iteration: u64,
    iteration: u64,
    is_private: bool,
    overwritten: Option<usize>,
}

/// The offset of the element that iterations race on.
pub struct Race(pub usize);

impl RaceDetector {
    pub fn new(elements: Vec<AccessHistory>, may_be_private: bool) -> RaceDetector {
        RaceDetector { elements, first_iteration: 1, iteration: 0, is_private: may_be_private, overwritten: None }
    }

    pub fn start_iteration(&mut self, is_first: bool) {
        self.iteration += 1;
        if is_first {
            self.first_iteration = self.iteration;
        }
    }

    pub fn record_read(&mut self, offset: usize) -> Result<(), Race> {
        let last_write = self.record_access(offset).last_write;
        if (self.first_iteration..self.iteration).contains(&last_write) {
            return Err(Race(offset));
        }
        self.is_private &= last_write == self.iteration;
        self.check_overwrite()
    }

    pub fn record_write(&mut self, offset: usize, changes_value: bool) -> Result<(), Race> {
        if self.record_access(offset).first_access < self.iteration && changes_value {
            self.overwritten = Some(offset);
        }
        self.elements[offset].last_write = self.iteration;
        self.check_overwrite()
    }

    fn record_access(&mut self, offset: usize) -> AccessHistory {
        let element = &mut self.elements[offset];
        if element.first_access < self.first_iteration {
            element.first_access = self.iteration;
        }
        *element
    }

    fn check_overwrite(&self) -> Result<(), Race> {
        self.overwritten.filter(|_| !self.is_private).map_or(Ok(()), |offset| Err(Race(offset)))
    }
}
