use unproxy::{ansible, cluster};

fn main() -> std::process::ExitCode {
    ansible::run(&cluster::SWITCH, cluster::switch)
}
