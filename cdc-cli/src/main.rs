//! The executable, with the built-in sources, sinks and transforms.

fn main() -> std::process::ExitCode {
    cdc_cli::main(cdc_config::Registry::new())
}
