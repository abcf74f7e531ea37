//! Who goes when.

use super::progress::Progress;

/// One item of `unproxy_serial`, which reads as a play's `serial` does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Size {
    Hosts(usize),
    Percent(usize),
}

pub const DEFAULT: [Size; 2] = [Size::Hosts(1), Size::Percent(25)];
pub const ALL: Size = Size::Percent(100);

/// How many hosts a batch may have. Its verdict gets each probe three times, which for this many
/// is a quarter of the most that a module reads.
pub fn most_hosts(probes_of_each: usize) -> usize {
    const MOST_PROBES: usize = 200_000;
    (MOST_PROBES / probes_of_each.max(1)).max(1)
}

impl Size {
    pub fn parse(word: &str) -> Result<Self, String> {
        let size = match word.strip_suffix('%') {
            Some(share) => share
                .parse()
                .ok()
                .filter(|it| *it <= 100)
                .map(Self::Percent),
            None if word == "0" => Some(ALL),
            None => word.parse().ok().map(Self::Hosts),
        };
        size.ok_or_else(|| "is not a number of hosts, or a percentage such as 25%".into())
    }

    fn of(self, total: usize) -> usize {
        match self {
            Self::Hosts(count) => count,
            Self::Percent(share) => total * share / 100,
        }
        .max(1)
    }
}

/// The most hosts that these sizes put in one batch, of `total`.
pub fn largest(sizes: &[Size], total: usize) -> usize {
    sizes.iter().map(|it| it.of(total)).max().unwrap_or(total)
}

pub struct Member<'a, T> {
    pub item: T,
    /// Where an earlier run left it.
    pub progress: Progress,
    /// It goes by itself, after the others: a control-plane host.
    pub alone: bool,
    pub sizes: &'a [Size],
}

/// What an earlier run left half done comes first: all at once where kube-proxy is off, since those
/// may have no Services, and then the others in batches as usual.
pub fn plan<T>(members: Vec<Member<T>>) -> Vec<Vec<T>> {
    let (first, rest): (Vec<_>, _) = members.into_iter().partition(|it| it.progress.is_cut_off());
    let (unverified, rest): (Vec<_>, _) = rest
        .into_iter()
        .partition(|it: &Member<T>| it.progress.is_half_done());
    cut(first.into_iter().map(|it| it.item).collect(), &[ALL])
        .into_iter()
        .chain(in_order(unverified))
        .chain(in_order(rest))
        .collect()
}

/// The workers, where those that share a setting are cut by it. Then the control plane.
fn in_order<T>(members: Vec<Member<T>>) -> impl Iterator<Item = Vec<T>> {
    let mut last = Vec::new();
    let mut groups: Vec<(&[Size], Vec<T>)> = Vec::new();
    for member in members {
        if member.alone {
            last.push(vec![member.item]);
        } else if let Some(group) = groups.iter_mut().find(|it| it.0 == member.sizes) {
            group.1.push(member.item);
        } else {
            groups.push((member.sizes, vec![member.item]));
        }
    }
    let workers = groups.into_iter().flat_map(|(sizes, all)| cut(all, sizes));
    workers.chain(last)
}

/// The last size repeats.
pub fn cut<T>(items: Vec<T>, sizes: &[Size]) -> Vec<Vec<T>> {
    let (total, mut items) = (items.len(), items.into_iter());
    let sizes = sizes.iter().chain(sizes.last().into_iter().cycle());
    let batches = sizes.map(|size| items.by_ref().take(size.of(total)).collect::<Vec<_>>());
    batches.take_while(|batch| !batch.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sizes(text: &str) -> Vec<Size> {
        text.split(',').map(|it| Size::parse(it).unwrap()).collect()
    }

    #[test]
    fn sizes_read_as_a_plays_serial() {
        for (text, total, wanted) in [
            ("1,25%", 9, vec![1, 2, 2, 2, 2]),
            ("1,25%", 2, vec![1, 1]),
            ("2,3", 9, vec![2, 3, 3, 1]),
            ("0", 4, vec![4]),
            ("0%", 2, vec![1, 1]),
            ("50", 4, vec![4]),
            ("1", 0, vec![]),
        ] {
            let batches = cut(vec![(); total], &sizes(text));
            assert_eq!(Vec::from_iter(batches.iter().map(Vec::len)), wanted);
        }
        for bad in ["-1", "1.5", "101%", "-5%", "%", "all"] {
            assert!(Size::parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn half_done_nodes_go_first_and_the_control_plane_last() {
        let (one, all) = (sizes("1,100%"), sizes("100%"));
        let names = "cp1 cp2! cp3 cp4? w1 gpu1 w2 w3! w4 gpu2 w5? w6?".split(' ');
        let members = names.map(|name| Member {
            item: name,
            progress: match name.chars().last() {
                Some('!') => Progress::Started,
                Some('?') => Progress::Unverified,
                _ => Progress::Untouched,
            },
            alone: name.starts_with("cp"),
            sizes: if name.starts_with("gpu") { &all } else { &one },
        });
        let batches = plan(members.collect()).into_iter().map(|it| it.join(" "));
        let wanted = [
            "cp2! w3!",
            "w5?",
            "w6?",
            "cp4?",
            "w1",
            "w2 w4",
            "gpu1 gpu2",
            "cp1",
            "cp3",
        ];
        assert_eq!(batches.collect::<Vec<_>>(), wanted);
    }
}
