//! Reads TensorIR script. Ruff parses the Python; nothing is ever executed.

mod blocks;
mod declarations;
mod expressions;
mod scope;
mod statements;
mod syntax;

pub use statements::MAX_STATEMENT_DEPTH;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use ruff_python_ast::token::TokenKind;
use ruff_python_parser::{Mode, lexer, parse_module};
use ruff_text_size::{Ranged, TextRange, TextSize};

use crate::{Annotation, Annotations, Buffer, Func, Var};
use scope::SymbolTable;

const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// This bounds the depth of Ruff's tree, which is freed by recursion.
const MAX_STATEMENT_TOKENS: usize = 50_000;
/// The stack size for the deepest script within the limits, on any calling thread. Unused pages are never committed.
const STACK_BYTES: usize = 64 << 20;

/// Displays as the message above the offending line.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{rendered}")]
pub struct ScriptError {
    pub message: String,
    /// Counted from one.
    pub line: usize,
    /// In characters, counted from one.
    pub column: usize,
    rendered: String,
}

/// The function that `text` defines, or its `main` if it defines several.
pub fn parse(text: &str) -> Result<Func, ScriptError> {
    parse_with_constants(text, &[])
}

/// As [`parse`], where the script may also use the named constants.
pub fn parse_with_constants(text: &str, constants: &[(String, Annotation)]) -> Result<Func, ScriptError> {
    if text.len() > MAX_SCRIPT_BYTES {
        return Err(ParseError::new(TextRange::default(), format!("the script is over {MAX_SCRIPT_BYTES} bytes long"))
            .into_script_error(""));
    }
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let parse_text = || {
        check_statement_lengths(&text)?;
        let module = parse_module(&text).map_err(|error| ParseError::new(error.location, error.error.to_string()))?;
        let mut parser = Parser::default();
        constants.iter().for_each(|(name, constant)| parser.scope.define_symbol(name, constant.into()));
        parser.parse_module(&module.syntax().body)
    };
    stacker::grow(STACK_BYTES, parse_text).map_err(|parse_error| parse_error.into_script_error(&text))
}

fn check_statement_lengths(text: &str) -> ParseResult<()> {
    let (mut lexer, mut token_count, mut line) = (lexer::lex(text, Mode::Module), 0, 0);
    while token_count <= MAX_STATEMENT_TOKENS {
        match lexer.next_token() {
            TokenKind::EndOfFile => return Ok(()),
            TokenKind::Newline => (token_count, line) = (0, line + 1),
            TokenKind::NonLogicalNewline => line += 1,
            TokenKind::Comment => {}
            _ => token_count += 1,
        }
    }
    let start = text.split_inclusive('\n').take(line).map(TextSize::of).sum();
    Err(ParseError::new(TextRange::empty(start), format!("this statement has more than {MAX_STATEMENT_TOKENS} tokens")))
}

#[derive(Default)]
struct Parser {
    scope: SymbolTable,
    /// True outside a function's body, where an undefined name declares a size.
    in_signature: bool,
    sizes: Vec<Var>,
    params: Vec<Option<Buffer>>,
    temps: Vec<Buffer>,
    annotations: Annotations,
    statement_depth: usize,
    expression_depth: usize,
}

struct ParseError {
    range: TextRange,
    message: String,
}

type ParseResult<T> = Result<T, ParseError>;

impl ParseError {
    fn new(location: impl Ranged, message: impl Into<String>) -> ParseError {
        ParseError { range: location.range(), message: message.into() }
    }

    fn into_script_error(self, text: &str) -> ScriptError {
        let start = text.floor_char_boundary(self.range.start().to_usize().min(text.trim_end().len()));
        let line_start = text[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let (line, column) = (text[..start].matches('\n').count() + 1, text[line_start..start].chars().count() + 1);
        let source_line = text[line_start..].lines().next().unwrap_or_default();
        let end = source_line.floor_char_boundary(self.range.end().to_usize().max(start) - line_start);
        let snippet = Snippet::source(source_line)
            .line_start(line)
            .annotation(AnnotationKind::Primary.span(start - line_start..end));
        let title = Level::ERROR.no_name().primary_title(format!("line {line}, column {column}: {}", self.message));
        ScriptError {
            rendered: Renderer::plain().render(&[title.element(snippet)]),
            message: self.message,
            line,
            column,
        }
    }
}

/// Attaches a source location to an error message.
trait WithLocation<T> {
    fn with_location(self, location: impl Ranged) -> ParseResult<T>;
}

impl<T, M: Into<String>> WithLocation<T> for Result<T, M> {
    fn with_location(self, location: impl Ranged) -> ParseResult<T> {
        self.map_err(|message| ParseError::new(location, message))
    }
}
