//! The matrix of links between a node's GPUs, in the style of `nvidia-smi topo -m`.

/// The cells of each GPU's row, without its label. Adapters' rows and the legend are left out.
pub(crate) fn rows(matrix: &str) -> impl Iterator<Item = impl Iterator<Item = &str>> {
    let below_header = matrix.lines().filter(|line| !line.trim().is_empty()).skip(1);
    below_header.filter_map(|line| {
        let mut cells = line.split_whitespace();
        cells.next()?.strip_prefix("GPU")?.parse::<u32>().is_ok().then_some(cells)
    })
}

/// Hypercluster's spelling of the matrix whose cells `link` gives.
pub(crate) fn write<'a>(gpus: usize, link: impl Fn(usize, usize) -> &'a str) -> String {
    let line = |label: String, cells: Vec<String>| format!("{label}\t{}\n", cells.join("\t"));
    let name = |gpu| format!("GPU{gpu}");
    let cell = |from, to| if from == to { "X" } else { link(from, to) }.to_owned();
    let row = |from| line(name(from), (0..gpus).map(|to| cell(from, to)).collect());
    let header = (gpus > 0).then(|| line("GPU".into(), (0..gpus).map(name).collect()));
    header.into_iter().chain((0..gpus).map(row)).collect()
}

/// Hypercluster's measure of how well the GPUs are joined.
pub(crate) fn score(matrix: &str) -> f64 {
    let matrix = matrix.to_ascii_uppercase();
    let count = |word| matrix.matches(word).count() as f64;
    count("NV") - 0.1 * (count("SYS") + count("PIX"))
}

/// Whether NVLink joins each two of the first `gpus` GPUs.
pub(crate) fn is_nvlinked(matrix: &str, gpus: usize) -> bool {
    let is_link = |cell: &&str| cell.to_ascii_uppercase().starts_with("NV");
    let links: usize =
        rows(matrix).take(gpus).map(|row| row.take(gpus).filter(is_link).count()).sum();
    links == gpus * (gpus - 1)
}
