fn main() -> std::process::ExitCode {
    mfud::main()
}
