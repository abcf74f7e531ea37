use unproxy::{ansible, cluster};

// The cluster modules share nearly all their code, so a release has this one file under all names.
fn main() -> std::process::ExitCode {
    ansible::run_by_name(&[
        (&cluster::ROLLOUT, cluster::rollout),
        (&cluster::REMOVE, cluster::remove),
        (&cluster::SWITCH, cluster::switch),
    ])
}
