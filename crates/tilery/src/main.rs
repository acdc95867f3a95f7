use std::process::ExitCode;

fn main() -> ExitCode {
    tilery::cli::main(std::env::args_os()).into()
}
