//! Random scripts: chains of elementwise ops, reductions, in-place updates, scans and scatters over irregular extents.

use fastrand::Rng;

const EXTENTS: [&str; 16] = ["0", "1", "2", "3", "4", "4", "5", "6", "7", "8", "8", "12", "13", "n", "n", "m"];

/// The name and extent of an axis.
type Axis = (&'static str, &'static str);

#[derive(Clone)]
struct Array {
    name: String,
    shape: Vec<&'static str>,
}

struct ScriptGenerator<'a> {
    rng: &'a mut Rng,
    dtype: &'static str,
    extents: Vec<&'static str>,
    /// The inputs, then what the stages have written so far.
    arrays: Vec<Array>,
    lines: Vec<String>,
    block_count: usize,
}

pub fn generate_script(rng: &mut Rng) -> String {
    let extents = (0..rng.usize(1..=3)).map(|_| choose_item(rng, &EXTENTS)).collect();
    // Floats get few stages, so that their sums stay exact in any order.
    let (dtype, stages) = if rng.u8(..4) == 0 { ("float32", rng.usize(1..=2)) } else { ("int32", rng.usize(1..=4)) };
    let mut generator = ScriptGenerator { rng, dtype, extents, arrays: Vec::new(), lines: Vec::new(), block_count: 0 };
    for name in ["A", "B"] {
        let shape = generator.generate_shape();
        generator.arrays.push(Array { name: name.into(), shape });
    }
    (0..stages).for_each(|_| generator.emit_stage());
    generator.into_script()
}

pub fn choose_item<T: Clone>(rng: &mut Rng, items: &[T]) -> T {
    items[rng.usize(..items.len())].clone()
}

impl ScriptGenerator<'_> {
    fn into_script(self) -> String {
        let (mut params, mut temps) = (Vec::new(), String::new());
        for (array_index, Array { name, shape }) in self.arrays.iter().enumerate() {
            let declared = format!("({},), \"{}\"", shape.join(", "), self.dtype);
            if array_index < 2 || array_index + 1 == self.arrays.len() || self.rng.u8(..8) == 0 {
                params.push(format!("{name}: T.Buffer({declared})"));
            } else {
                temps += &format!("    {name} = T.alloc_buffer({declared})\n");
            }
        }
        let body: String = self.lines.iter().map(|line| format!("    {line}\n")).collect();
        format!("def main({}, sized: T.Buffer((n, m), \"int8\")):\n{temps}{body}", params.join(", "))
    }

    fn generate_shape(&mut self) -> Vec<&'static str> {
        // Three long axes would only make the interpreter slow.
        let is_long = self.extents.iter().any(|extent| extent.len() > 1);
        let rank = choose_item(self.rng, &[1, 2, 2, 2, if is_long { 1 } else { 3 }]);
        (0..rank).map(|_| choose_item(self.rng, &self.extents)).collect()
    }

    fn emit_stage(&mut self) {
        let shape =
            if self.rng.bool() { self.arrays[self.arrays.len() - 1].shape.clone() } else { self.generate_shape() };
        let array = Array { name: format!("S{}", self.arrays.len() - 2), shape };
        let axes: Vec<Axis> = ["i", "j", "k"].into_iter().zip(array.shape.iter().copied()).collect();
        let target = format_element(&array.name, &axes);
        match self.rng.u8(..20) {
            0..8 => self.emit_elementwise(&target, &axes),
            8..15 => self.emit_reduction(&target, &axes),
            15 => self.emit_two_writers(&target, &axes),
            16 => self.emit_loops_without_block(&target, &axes),
            17 => self.emit_two_outputs(&array, &axes),
            _ => self.emit_imperfect_nest(&target, &axes),
        }
        self.arrays.push(array);
        if self.rng.u8(..5) == 0 {
            self.emit_update();
        }
    }

    fn emit_elementwise(&mut self, target: &str, axes: &[Axis]) {
        let (value, other) = (self.generate_value(axes), self.generate_value(axes));
        let body = match self.rng.u8(..10) {
            0 => vec![format!("x: T.{} = {value}", self.dtype), format!("{target} = x + T.max(x, {other})")],
            _ => vec![format!("{target} = {value}")],
        };
        self.emit_nest(0, axes, 0, &"S".repeat(axes.len()), &body);
    }

    fn emit_reduction(&mut self, target: &str, spatial: &[Axis]) {
        let count = if spatial.len() < 3 && self.rng.u8(..3) == 0 { 2 } else { 1 };
        let steps: Vec<Axis> =
            ["r", "s"][..count].iter().map(|name| (*name, choose_item(self.rng, &self.extents))).collect();
        let axes = [spatial, &steps].concat();
        let value = self.generate_value(&axes);
        let step = match self.rng.u8(..8) {
            0 => format!("T.max({target}, {value})"),
            1 => format!("T.min({value}, {target})"),
            2 => format!("{value} - {target}"),
            _ => format!("{target} + ({value})"),
        };
        let start = if self.rng.u8(..4) == 0 { self.generate_value(spatial) } else { self.generate_constant() };
        let body = ["with T.init():".into(), format!("    {target} = {start}"), format!("{target} = {step}")];
        self.emit_nest(0, &axes, 0, &("S".repeat(spatial.len()) + &"R".repeat(count)), &body);
    }

    fn emit_two_writers(&mut self, target: &str, axes: &[Axis]) {
        let part = choose_item(self.rng, &["i % 2 == 0", "i < 3"]);
        for cond in [part.into(), format!("not ({part})")] {
            let value = self.generate_value(axes);
            self.emit_nest(
                0,
                axes,
                0,
                &"S".repeat(axes.len()),
                &[format!("if {cond}:"), format!("    {target} = {value}")],
            );
        }
    }

    fn emit_two_outputs(&mut self, array: &Array, axes: &[Axis]) {
        let second_output = Array { name: format!("{}b", array.name), shape: array.shape.clone() };
        let stores = [&second_output, array]
            .map(|array| format!("{} = {}", format_element(&array.name, axes), self.generate_value(axes)));
        self.emit_nest(0, axes, 0, &"S".repeat(axes.len()), &stores);
        self.arrays.push(second_output);
    }

    fn emit_loops_without_block(&mut self, target: &str, axes: &[Axis]) {
        for (depth, (name, extent)) in axes.iter().enumerate() {
            self.emit_line(depth, format!("for {name} in range({extent}):"));
        }
        let value = self.generate_value(axes);
        self.emit_line(axes.len(), format!("{target} = {value}"));
    }

    /// An init and a sum under the same loops, the sum sometimes over a triangular domain.
    fn emit_imperfect_nest(&mut self, target: &str, spatial: &[Axis]) {
        let start = self.generate_value(spatial);
        self.emit_nest(0, spatial, 0, &"S".repeat(spatial.len()), &[format!("{target} = {start}")]);
        let axes = [spatial, &[("r", spatial[0].1)]].concat();
        let (value, header) = (self.generate_value(&axes), self.lines.len());
        self.emit_nest(
            1,
            &axes,
            spatial.len(),
            &("S".repeat(spatial.len()) + "R"),
            &[format!("{target} = {target} + ({value})")],
        );
        if self.rng.bool() {
            self.lines[header] = "    for r0 in range(i0 + 1):".into();
        }
    }

    /// Rewrites an array in place.
    fn emit_update(&mut self) {
        let array = if self.rng.u8(..4) == 0 {
            choose_item(self.rng, &self.arrays)
        } else {
            self.arrays[self.arrays.len() - 1].clone()
        };
        let axes: Vec<Axis> = ["i", "j", "k"].into_iter().zip(array.shape.iter().copied()).collect();
        let (target, value) = (format_element(&array.name, &axes), self.generate_load(&self.arrays[0].clone(), &axes));
        let body = match self.rng.u8(..5) {
            0 => vec![format!(
                "{target} = T.max({}, {value}) + {}",
                self.generate_load(&array, &axes),
                self.generate_constant()
            )],
            1 => vec![format!("if {value} > {}:", self.generate_constant()), format!("    {target} = {value}")],
            2 => {
                let scatter_index = format!("T.min(T.abs(T.cast({value}, \"int64\")), {} - 1)", axes[0].1);
                let scattered = target.replacen("[i", "[at", 1);
                vec![
                    format!("with T.checked({scatter_index}, {}, \"scatter\") as at:", axes[0].1),
                    format!("    {scattered} = {target}"),
                ]
            }
            _ => vec![format!("{target} = {target} + {value}")],
        };
        self.emit_nest(0, &axes, 0, &"S".repeat(axes.len()), &body);
    }

    /// A block under new loops for all but its first `shared` axes.
    fn emit_nest(&mut self, depth: usize, axes: &[Axis], shared: usize, kinds: &str, body: &[String]) {
        let loop_vars: Vec<String> = axes[shared..].iter().map(|(name, _)| format!("{name}0")).collect();
        let extents: Vec<&str> = axes[shared..].iter().map(|(_, extent)| *extent).collect();
        self.emit_line(depth, format!("for {} in T.grid({}):", loop_vars.join(", "), extents.join(", ")));
        self.block_count += 1;
        self.emit_line(depth + 1, format!("with T.block(\"b{}\"):", self.block_count));
        for ((name, extent), kind) in axes.iter().zip(kinds.chars()) {
            self.emit_line(depth + 2, format!("{name} = T.axis.{kind}({extent}, {name}0)"));
        }
        body.iter().for_each(|line| self.emit_line(depth + 2, line.clone()));
    }

    fn emit_line(&mut self, depth: usize, text: String) {
        self.lines.push("    ".repeat(depth) + &text);
    }

    fn generate_constant(&mut self) -> String {
        format!("T.{}({})", self.dtype, self.rng.i8(-2..=3))
    }

    fn generate_value(&mut self, axes: &[Axis]) -> String {
        let newest = self.generate_load(&self.arrays[self.arrays.len() - 1].clone(), axes);
        let other = choose_item(self.rng, &self.arrays);
        match self.rng.u8(..8) {
            0..3 => format!("{newest} + {}", self.generate_constant()),
            3 => format!("{newest} - T.cast({}, \"{}\")", choose_item(self.rng, axes).0, self.dtype),
            4 | 5 => format!("{newest} * {}", self.generate_load(&self.arrays[0].clone(), axes)),
            _ => format!("{newest} + {}", self.generate_load(&other, axes)),
        }
    }

    /// An element of `array`, guarded where its indices may be out of bounds.
    fn generate_load(&mut self, array: &Array, axes: &[Axis]) -> String {
        let (mut indices, mut guards, mut unused) = (Vec::new(), Vec::new(), axes.to_vec());
        let is_identity = self.rng.bool();
        for size in &array.shape {
            let fitting: Vec<Axis> = unused.iter().copied().filter(|(_, extent)| extent == size).collect();
            let (axis, extent) = match &fitting[..] {
                [] => choose_item(self.rng, axes),
                [first, ..] if is_identity && axes.len() == array.shape.len() => *first,
                _ => choose_item(self.rng, &fitting),
            };
            unused.retain(|(name, _)| *name != axis);
            let (shift, other) = (self.rng.u8(1..=3), choose_item(self.rng, axes).0);
            let (index, is_inside) = match if is_identity { 0 } else { self.rng.u8(..14) } {
                1 => (format!("{size} - 1 - {axis}"), true),
                2 if extent == *size && extent != "0" => (format!("({axis} + {shift}) % {size}"), true),
                3 => (format!("{axis} // 2"), true),
                4 => (format!("T.min({axis} + {shift}, {size} - 1)"), true),
                5 => (format!("{axis} + {shift}"), false),
                6 => (format!("{axis} - {shift}"), false),
                7 => (format!("{axis} * 2 + {other} - 1"), false),
                8 => (format!("{axis} * {shift}"), false),
                9 if *size != "0" && self.rng.bool() => (
                    format!("T.abs(T.cast({}, \"int64\")) % {size}", self.generate_load(&self.arrays[0].clone(), axes)),
                    true,
                ),
                _ => (axis.into(), true),
            };
            if index.contains('[') {
                guards.push(format!("0 < {size}"));
            } else if !is_inside || extent != *size {
                guards.push(format!("0 <= {index} and {index} < {size}"));
            }
            indices.push(index);
        }
        let element = format!("{}[{}]", array.name, indices.join(", "));
        if guards.is_empty() {
            element
        } else {
            format!("T.if_then_else({}, {element}, {})", guards.join(" and "), self.generate_constant())
        }
    }
}

fn format_element(name: &str, axes: &[Axis]) -> String {
    format!("{name}[{}]", axes.iter().map(|(axis, _)| *axis).collect::<Vec<_>>().join(", "))
}
