//! Text in aligned columns.

use std::fmt;

pub struct Table {
    rows: Vec<Vec<String>>,
    right_aligned: Vec<bool>,
}

impl Table {
    /// A heading that starts with `>` marks a column of figures, which is aligned to the right.
    pub fn new(headings: &[&str]) -> Self {
        Self {
            rows: vec![headings.iter().map(|heading| heading.trim_start_matches('>').to_uppercase()).collect()],
            right_aligned: headings.iter().map(|heading| heading.starts_with('>')).collect(),
        }
    }

    pub fn row(&mut self, cells: &[&dyn fmt::Display]) {
        assert_eq!(cells.len(), self.right_aligned.len());
        self.rows.push(cells.iter().map(|cell| cell.to_string().replace(['\n', '\t'], " ")).collect());
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width_of = |column: usize| self.rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..self.right_aligned.len()).map(width_of).collect();
        for row in &self.rows {
            let cells = row.iter().zip(&widths).zip(&self.right_aligned).map(|((cell, &width), &right)| {
                if right { format!("{cell:>width$}") } else { format!("{cell:width$}") }
            });
            writeln!(formatter, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        Ok(())
    }
}
