use unproxy::ansible;
use unproxy::node::{info, purge, visit};

// The node modules share nearly all their code, so a release has this one file under all names.
fn main() -> std::process::ExitCode {
    ansible::run_by_name(&[
        (&visit::MODULE, visit::run),
        (&info::MODULE, info::run),
        (&purge::IPVS_PURGE, purge::ipvs),
        (&purge::NETFILTER_PURGE, purge::netfilter),
    ])
}
