//! The manual's snippets come from compiled files, and its links lead somewhere.

use crate::support::root;
use std::fs::read_to_string;
use std::path::Path;

#[test]
fn each_snippet_comes_from_the_file_that_it_names() {
    let mut checked = 0;
    for page in ["docs/adapters.md", "docs/frameworks.md"].map(|page| read_to_string(root().join(page)).unwrap()) {
        let parts: Vec<_> = page.split("```").collect();
        for pair in parts.chunks_exact(2) {
            let (language, code) = pair[1].split_once('\n').unwrap();
            if ["c", "cpp", "rust"].contains(&language) {
                let marker = pair[0].lines().last().unwrap();
                let path = marker.strip_prefix("<!-- ").and_then(|it| it.strip_suffix(" -->")).expect(code);
                assert!(read_to_string(root().join(path)).unwrap().contains(code), "{path} no longer holds:\n{code}");
                checked += 1;
            }
        }
    }
    assert!(checked > 10);
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let text = read_to_string(page).unwrap().to_lowercase().replace(' ', "-");
    let mut headings =
        text.lines().filter_map(|line| line.strip_prefix('#')?.trim_start_matches('#').strip_prefix('-'));
    headings.any(|heading| heading.replace(|it: char| !it.is_alphanumeric() && it != '-' && it != '_', "") == anchor)
}

#[test]
fn links_within_the_project_resolve() {
    let pages = root().join("docs").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([root().join("README.md")]).filter(|page| page.extension().unwrap() == "md") {
        let prose: String = read_to_string(&page).unwrap().split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).filter(|link| !link.starts_with("https:")) {
            let link = link.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            assert!(target.exists() && (anchor.is_empty() || has_heading(&target, anchor)), "{page:?} links to {link}");
        }
    }
}

#[test]
fn the_source_files_that_the_guides_name_exist() {
    let mut checked = 0;
    for page in ["architecture", "contributing", "extending"] {
        let text = read_to_string(root().join(format!("docs/{page}.md"))).unwrap();
        let prose: String = text.split("```").step_by(2).collect();
        let is_path = |code: &&str| {
            ["src/", "adapters/", "cli/", "python/", "tests/", "include/"].iter().any(|top| code.starts_with(top))
        };
        // The first recipe's files are for the reader to write.
        for path in prose.split('`').skip(1).step_by(2).filter(is_path).filter(|path| !path.contains("clamp")) {
            assert!(root().join(path).exists(), "{page}.md names {path}");
            checked += 1;
        }
    }
    assert!(checked > 30);
}
