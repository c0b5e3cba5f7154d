fn main() -> std::process::ExitCode {
    peft::main()
}
