//! Each relative link in the manual names a file, and a heading of it if it has an anchor.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use fancy_regex::Regex;

use super::markdown::{Page, pages};

static LINK: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\]\(([^)\s]+)\)").unwrap());
static CODE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"`[^`\n]*`").unwrap());

/// The anchors that GitHub gives a page's headings. A repeated one gets `-1`, `-2` and so on.
fn anchors(path: &Path) -> Vec<String> {
    let mut counts = BTreeMap::new();
    let mut anchors = Vec::new();
    for line in Page::read(path).prose.lines().filter(|line| line.starts_with('#')) {
        let heading = LINK.replace_all(line.trim_start_matches('#').trim(), "");
        let mut anchor = heading.to_lowercase().replace(' ', "-");
        anchor.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        let count = counts.entry(anchor.clone()).or_insert(0);
        if *count > 0 {
            anchor = format!("{anchor}-{count}");
        }
        *count += 1;
        anchors.push(anchor);
    }
    anchors
}

fn broken_links(path: &Path) -> Vec<String> {
    let prose = Page::read(path).prose;
    let prose = CODE.replace_all(&prose, "");
    let mut broken = Vec::new();
    for captures in LINK.captures_iter(&prose).map(Result::unwrap) {
        let link = &captures[1];
        if link.contains("://") {
            continue;
        }
        let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target = if file.is_empty() { path.to_owned() } else { path.parent().unwrap().join(file) };
        let resolves =
            target.exists() && (anchor.is_empty() || anchors(&target).iter().any(|known| known == anchor));
        if !resolves {
            broken.push(link.to_owned());
        }
    }
    broken
}

#[test]
fn every_link_in_the_manual_resolves() {
    let mut broken = Vec::new();
    for pattern in ["README.md", "CHANGELOG.md", "docs/**/*.md"] {
        let pages = pages(pattern);
        assert!(!pages.is_empty(), "no page matches {pattern}");
        for page in pages {
            broken.extend(broken_links(&page).iter().map(|link| format!("{}: {link}", page.display())));
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[test]
fn a_missing_file_and_a_missing_heading_are_found() {
    let folder = tempfile::tempdir().unwrap();
    let page = folder.path().join("page.md");
    let text = "# Did `peft` learn?\n## Twice\n## Twice\n```sh\n# A comment\n```\n\
                [a](#did-peft-learn) [b](page.md#twice-1) `[c](code)` [d](https://example.com/page.md)\n\
                [e](absent.md) [f](page.md#twice-2) [`g`](#a-comment)\n";
    fs::write(&page, text).unwrap();
    assert_eq!(broken_links(&page), ["absent.md", "page.md#twice-2", "#a-comment"]);
}
