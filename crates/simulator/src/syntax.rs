//! Parses PTX text into statements with resolved register names.

use rustc_hash::FxHashMap;

use crate::error::ParseError;
use crate::types::Type;

#[derive(Default)]
pub struct Source<'a> {
    pub arrays: Vec<Array<'a>>,
    /// The names of dynamic shared memory.
    pub shared: Vec<&'a str>,
    pub entries: Vec<Entry<'a>>,
}

/// In global or constant memory.
pub struct Array<'a> {
    pub name: &'a str,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Entry<'a> {
    pub name: &'a str,
    pub parameters: Vec<&'a str>,
    pub required_threads: Option<u64>,
    pub max_threads: Option<u64>,
    /// The local variables, with their offsets.
    pub locals: Vec<(&'a str, usize)>,
    pub local_bytes: usize,
    pub registers: Vec<Type>,
    pub branch_tables: FxHashMap<&'a str, Vec<&'a str>>,
    pub statements: Vec<Statement<'a>>,
}

pub struct Statement<'a> {
    pub line: u32,
    pub guard: Option<Operand<'a>>,
    /// The opcode with its modifiers, or the name of a label.
    pub opcode: &'a str,
    pub is_label: bool,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Clone, Debug)]
pub enum Operand<'a> {
    Register(usize),
    /// A label, a variable, a special register or `_`.
    Name(&'a str),
    /// An integer, or a float32 in hexadecimal.
    Bits(u64),
    Double(f64),
    Not(Box<Operand<'a>>),
    Address(Box<Operand<'a>>, i64),
    /// `{a, b}` or `a|b`.
    List(Vec<Operand<'a>>),
}

impl Operand<'_> {
    /// The bits of a literal, as a value of type `ty`.
    pub fn to_constant_bits(&self, ty: Type) -> Option<u64> {
        match (self, ty.get_bit_width()) {
            (&Operand::Bits(bits), _) => Some(bits),
            (&Operand::Double(value), 64) => Some(value.to_bits()),
            (&Operand::Double(value), 32) => Some((value as f32).to_bits().into()),
            _ => None,
        }
    }

    pub fn visit_registers(&self, visit: &mut impl FnMut(usize)) {
        match self {
            Operand::Register(register) => visit(*register),
            Operand::Not(inner) | Operand::Address(inner, _) => inner.visit_registers(visit),
            Operand::List(items) => items.iter().for_each(|item| item.visit_registers(visit)),
            Operand::Name(_) | Operand::Bits(_) | Operand::Double(_) => {}
        }
    }
}

pub fn parse_ptx(text: &str) -> Result<Source<'_>, ParseError> {
    let mut parser = Parser { rest: text, token: "", line: 1, scopes: Vec::new() };
    parser.next_token();
    parser.parse_source().map_err(|message| ParseError { line: parser.line, message })
}

type ParseResult<T = ()> = Result<T, String>;

#[derive(Default)]
struct Scope<'a> {
    named: FxHashMap<&'a str, usize>,
    /// `%r<9>`: the first register, and how many there are.
    numbered: FxHashMap<&'a str, (usize, usize)>,
}

struct Parser<'a> {
    rest: &'a str,
    /// Empty at the end.
    token: &'a str,
    line: u32,
    scopes: Vec<Scope<'a>>,
}

/// The length of the space, comment or token that `text` starts with, and whether it is a token.
fn scan_lexeme(text: &str) -> (usize, bool) {
    let bytes = text.as_bytes();
    let find_end =
        |end: &str, from: usize| text[from..].find(end).map_or(text.len(), |offset| from + offset + end.len());
    let mut word_len = 0;
    loop {
        word_len += match &bytes[word_len..] {
            [b':', b':', ..] => 2,
            [b'a'..=b'z' | b'A'..=b'Z' | b'0'..=b'9' | b'_' | b'$' | b'%' | b'.', ..] => 1,
            _ => break,
        };
    }
    match bytes {
        _ if word_len > 0 => (word_len, true),
        [b' ' | b'\t' | b'\r' | b'\n', ..] => (1, false),
        [b'/', b'/', ..] => (find_end("\n", 2), false),
        [b'/', b'*', ..] => (find_end("*/", 2), false),
        [b'"', ..] => (find_end("\"", 1), true),
        _ => (text.chars().next().map_or(0, char::len_utf8), true),
    }
}

fn parse_number(token: &str) -> Option<Operand<'static>> {
    let digits = token.strip_suffix('U').unwrap_or(token);
    Some(match digits.split_at_checked(2) {
        Some(("0x" | "0X" | "0f" | "0F", digits)) => Operand::Bits(u64::from_str_radix(digits, 16).ok()?),
        Some(("0d" | "0D", digits)) => Operand::Double(f64::from_bits(u64::from_str_radix(digits, 16).ok()?)),
        Some(("0b" | "0B", digits)) => Operand::Bits(u64::from_str_radix(digits, 2).ok()?),
        _ if digits.contains('.') => Operand::Double(digits.parse().ok()?),
        _ => Operand::Bits(u64::from_str_radix(digits, if digits.starts_with('0') { 8 } else { 10 }).ok()?),
    })
}

impl<'a> Parser<'a> {
    fn next_token(&mut self) -> &'a str {
        loop {
            let (length, is_token) = scan_lexeme(self.rest);
            let (text, rest) = self.rest.split_at(length);
            self.rest = rest;
            if is_token {
                return std::mem::replace(&mut self.token, text);
            }
            self.line += text.bytes().filter(|&byte| byte == b'\n').count() as u32;
        }
    }

    fn eat_token(&mut self, token: &str) -> bool {
        let found = self.token == token;
        if found {
            self.next_token();
        }
        found
    }

    fn report_unexpected<T>(&self, expected: &str) -> ParseResult<T> {
        match self.token {
            "" => Err(format!("expected {expected}, but the text ends")),
            token => Err(format!("expected {expected}, but found `{token}`")),
        }
    }

    fn expect_token(&mut self, token: &str) -> ParseResult {
        if self.eat_token(token) { Ok(()) } else { self.report_unexpected(&format!("`{token}`")) }
    }

    fn parse_name(&mut self) -> ParseResult<&'a str> {
        let is_name = self.token.starts_with(|c: char| c.is_ascii_alphabetic() || "_$%".contains(c));
        if is_name { Ok(self.next_token()) } else { self.report_unexpected("a name") }
    }

    fn parse_integer(&mut self) -> ParseResult<u64> {
        let negative = self.eat_token("-");
        let Some(Operand::Bits(value)) = parse_number(self.token) else { return self.report_unexpected("an integer") };
        self.next_token();
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    fn parse_count(&mut self) -> ParseResult<usize> {
        let count = self.parse_integer()?;
        if count < 1 << 31 { Ok(count as usize) } else { Err(format!("the count {count} is not below 2^31")) }
    }

    fn parse_type(&mut self) -> ParseResult<Type> {
        let Some(ty) = self.token.strip_prefix('.').and_then(Type::from_name) else {
            return self.report_unexpected("a type");
        };
        self.next_token();
        Ok(ty)
    }

    fn parse_list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> ParseResult<T>) -> ParseResult<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat_token(end) {
            if !items.is_empty() {
                self.expect_token(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn parse_source(&mut self) -> ParseResult<Source<'a>> {
        let mut source = Source::default();
        while !self.token.is_empty() {
            if self.eat_token(".version") || self.eat_token(".target") {
                self.next_token();
            } else if self.eat_token(".address_size") {
                self.expect_token("64")?;
            } else if self.eat_token(".extern") {
                self.expect_token(".shared")?;
                source.shared.push(self.parse_variable()?.0);
                self.expect_token(";")?;
            } else if self.eat_token(".global") || self.eat_token(".const") {
                source.arrays.push(self.parse_array()?);
            } else if self.eat_token(".entry") {
                source.entries.push(self.parse_entry()?);
            } else if !self.eat_token(".visible") && !self.eat_token(".weak") {
                return self.report_unexpected("an entry, an array or dynamic shared memory");
            }
        }
        Ok(source)
    }

    /// Returns the variable's name, element type and size in bytes.
    fn parse_variable(&mut self) -> ParseResult<(&'a str, Type, usize)> {
        if self.eat_token(".align") {
            self.parse_integer()?;
        }
        let (ty, name, mut length) = (self.parse_type()?, self.parse_name()?, 1);
        if self.eat_token("[") {
            length = if self.token == "]" { 0 } else { self.parse_count()? };
            self.expect_token("]")?;
        }
        Ok((name, ty, length * ty.get_byte_width()))
    }

    fn parse_array(&mut self) -> ParseResult<Array<'a>> {
        let (name, ty, size) = self.parse_variable()?;
        let mut bytes = Vec::new();
        if self.eat_token("=") {
            let values = if self.eat_token("{") {
                self.parse_list("}", Self::parse_operand)?
            } else {
                vec![self.parse_operand()?]
            };
            for value in values {
                let bits = value.to_constant_bits(ty).ok_or(format!("`{name}` must hold numbers"))?;
                bytes.extend(&bits.to_le_bytes()[..ty.get_byte_width()]);
            }
        }
        bytes.resize(size.max(bytes.len()), 0);
        self.expect_token(";")?;
        Ok(Array { name, bytes })
    }

    fn parse_parameter(&mut self) -> ParseResult<&'a str> {
        self.expect_token(".param")?;
        if self.parse_type()?.get_bit_width() != 64 {
            return Err("a parameter must have 64 bits".into());
        }
        while self.eat_token(".ptr") || self.eat_token(".global") {}
        if self.eat_token(".align") {
            self.parse_integer()?;
        }
        self.parse_name()
    }

    fn parse_thread_count(&mut self) -> ParseResult<Option<u64>> {
        let threads = self.parse_integer()?;
        while self.eat_token(",") {
            self.expect_token("1")?;
        }
        Ok(Some(threads))
    }

    fn parse_entry(&mut self) -> ParseResult<Entry<'a>> {
        let mut entry = Entry { name: self.parse_name()?, ..Entry::default() };
        if self.eat_token("(") {
            entry.parameters = self.parse_list(")", Self::parse_parameter)?;
        }
        while !self.eat_token("{") {
            if self.eat_token(".reqntid") {
                entry.required_threads = self.parse_thread_count()?;
            } else if self.eat_token(".maxntid") {
                entry.max_threads = self.parse_thread_count()?;
            } else if self.eat_token(".minnctapersm") || self.eat_token(".maxnreg") {
                self.parse_integer()?;
            } else {
                return self.report_unexpected("`{`");
            }
        }
        self.scopes.push(Scope::default());
        while !self.scopes.is_empty() {
            if self.eat_token("{") {
                self.scopes.push(Scope::default());
            } else if self.eat_token("}") {
                self.scopes.pop();
            } else if self.eat_token(".reg") {
                let ty = self.parse_type()?;
                self.parse_list(";", |parser| parser.parse_register_declaration(ty, &mut entry.registers))?;
            } else if self.eat_token(".local") {
                let (name, _, size) = self.parse_variable()?;
                let offset = entry.local_bytes.next_multiple_of(16);
                entry.locals.push((name, offset));
                entry.local_bytes = offset + size;
                self.expect_token(";")?;
            } else if self.eat_token(".pragma") {
                self.next_token();
                self.expect_token(";")?;
            } else {
                self.parse_statement(&mut entry)?;
            }
        }
        Ok(entry)
    }

    fn parse_register_declaration(&mut self, ty: Type, registers: &mut Vec<Type>) -> ParseResult {
        let (name, innermost) = (self.parse_name()?, self.scopes.len() - 1);
        if self.eat_token("<") {
            let count = self.parse_count()?;
            self.scopes[innermost].numbered.insert(name, (registers.len(), count));
            registers.extend(std::iter::repeat_n(ty, count));
            return self.expect_token(">");
        }
        self.scopes[innermost].named.insert(name, registers.len());
        registers.push(ty);
        Ok(())
    }

    fn parse_statement(&mut self, entry: &mut Entry<'a>) -> ParseResult {
        let line = self.line;
        let guard = if self.eat_token("@") { Some(self.parse_operand()?) } else { None };
        let opcode = self.parse_name()?;
        let is_label = self.eat_token(":");
        if is_label && self.eat_token(".branchtargets") {
            entry.branch_tables.insert(opcode, self.parse_list(";", Self::parse_name)?);
        } else {
            let operands = if is_label { Vec::new() } else { self.parse_list(";", Self::parse_operand)? };
            entry.statements.push(Statement { line, guard, opcode, is_label, operands });
        }
        Ok(())
    }

    fn parse_operand(&mut self) -> ParseResult<Operand<'a>> {
        if self.eat_token("{") {
            return Ok(Operand::List(self.parse_list("}", Self::parse_atom)?));
        }
        if self.eat_token("[") {
            let base = self.parse_atom()?;
            let offset = if self.eat_token("+") || self.token == "-" { self.parse_integer()? } else { 0 };
            self.expect_token("]")?;
            return Ok(Operand::Address(Box::new(base), offset as i64));
        }
        if self.eat_token("!") {
            return Ok(Operand::Not(Box::new(self.parse_atom()?)));
        }
        let atom = self.parse_atom()?;
        Ok(if self.eat_token("|") { Operand::List(vec![atom, self.parse_atom()?]) } else { atom })
    }

    fn parse_atom(&mut self) -> ParseResult<Operand<'a>> {
        let negative = self.eat_token("-");
        if negative || self.token.starts_with(|c: char| c.is_ascii_digit()) {
            let Some(number) = parse_number(self.token) else { return self.report_unexpected("a number") };
            self.next_token();
            return Ok(match number {
                Operand::Bits(value) if negative => Operand::Bits(value.wrapping_neg()),
                Operand::Double(value) if negative => Operand::Double(-value),
                number => number,
            });
        }
        let name = self.parse_name()?;
        let prefix = name.trim_end_matches(|c: char| c.is_ascii_digit());
        let register = self.scopes.iter().rev().find_map(|scope| {
            scope.named.get(name).copied().or_else(|| {
                let (&(first, count), index) =
                    (scope.numbered.get(prefix)?, name[prefix.len()..].parse::<usize>().ok()?);
                (index < count).then_some(first + index)
            })
        });
        Ok(register.map_or(Operand::Name(name), Operand::Register))
    }
}
