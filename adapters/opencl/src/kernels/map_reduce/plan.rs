//! Which kernel a reduction gets, and how its work is cut. kernels/reduce.cl explains the fields.

use super::reduction::Reduction;
use crate::kernels::grid::{Shares, groups_wanted};
use crate::kernels::nest::Nest;
use crate::kernels::source::{LANES, Source};
use crate::runtime::Properties;
use crate::settings::Style;

/// `PIECE` in kernels/reduce_rows.cl.
const PIECE: u64 = 64 * LANES as u64;
/// `BAND` in kernels/reduce_columns.cl.
const BAND: u64 = 8;
/// In cycles: finding a row, and merging the lanes of a result.
const ROW_COST: f32 = 12.0;
const RESULT_COST: f32 = 30.0;
/// The vectors of totals in a panel, over all outputs. They stay in the first cache.
const PANEL_VECTORS: u64 = 256;
/// A split's part is written and read again, so it must stand for many more elements than that.
const LEAST_BANDS_IN_A_SPLIT: u64 = 4;
/// On a GPU, this many neighbours read whole lines.
const GPU_NEIGHBOURS: u64 = 32;
const LEAST_STEPS_OF_A_MEMBER: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// On a CPU, with a vector's lanes along a reduced dimension.
    Rows,
    /// On a CPU, with the lanes along a kept dimension.
    Columns,
    /// On a GPU, with a team of work items for each result.
    Groups,
}

impl Method {
    pub fn kernel(self) -> &'static str {
        match self {
            Self::Rows => "reduce_rows",
            Self::Columns => "reduce_columns",
            Self::Groups => "reduce_groups",
        }
    }

    pub fn append(self, source: &mut Source, nest: &Nest) {
        source.define("PANEL", panel_vectors(nest));
        source.append(match self {
            Self::Rows => include_str!("../../../kernels/reduce_rows.cl"),
            Self::Columns => include_str!("../../../kernels/reduce_columns.cl"),
            Self::Groups => include_str!("../../../kernels/reduce_groups.cl"),
        });
    }
}

fn panel_vectors(nest: &Nest) -> u64 {
    PANEL_VECTORS / nest.output_count as u64
}

pub struct Plan {
    pub method: Method,
    /// The work items of a group.
    pub group: usize,
    /// The pieces of work that have results of their own, and how they are dealt to groups.
    pub units: u64,
    pub shares: Shares,
    /// The steps that each unit takes, and how they are dealt to splits.
    pub steps: u64,
    pub splits: Shares,
    /// For `Rows`, the pieces in a row. For `Columns`, the panels across. For `Groups`, the size of a team.
    pub cut: u64,
    /// For `Columns`, the width of a panel. For `Groups`, 1 if the members of a team are neighbours.
    pub order: u64,
}

/// A plan before its work is dealt to groups.
struct Work {
    method: Method,
    units: u64,
    steps: u64,
    least_steps_in_a_split: u64,
    cut: u64,
    order: u64,
}

/// Of the nest.
#[derive(Clone, Copy)]
struct Sizes {
    kept_dim: usize,
    reduced_dim: usize,
    results: u64,
    /// How many elements make one result.
    length: u64,
}

impl Plan {
    pub fn new(properties: &Properties, nest: &Nest, reduction: Reduction, group: usize, may_split: bool) -> Self {
        let (kept, rank) = (reduction.kept, nest.shape.len());
        let sizes = Sizes {
            kept_dim: kept - 1,
            reduced_dim: rank - 1,
            results: nest.count(0..kept),
            length: nest.count(kept..rank),
        };
        let Work { method, units, steps, least_steps_in_a_split, cut, order } = match properties.style {
            Style::Cpu if prefers_rows(nest, sizes) => rows(nest, sizes),
            Style::Cpu => columns(nest, sizes),
            Style::Gpu => groups(nest, sizes, group as u64),
        };
        let wanted = groups_wanted(properties, nest.work());
        let most_splits = if may_split { steps / least_steps_in_a_split } else { 1 };
        let splits = Shares::new(steps, (wanted / units).min(most_splits));
        let shares = Shares::for_device(properties, units, nest.work());
        Self { method, group, units, shares, steps, splits, cut, order }
    }
}

fn prefers_rows(nest: &Nest, sizes: Sizes) -> bool {
    let along = |dim| nest.cost_along(dim, nest.inputs(), ROW_COST);
    sizes.results == 1 || along(sizes.reduced_dim) + RESULT_COST / sizes.length as f32 <= along(sizes.kept_dim)
}

fn rows(nest: &Nest, sizes: Sizes) -> Work {
    let row = nest.size(sizes.reduced_dim);
    let pieces = row.div_ceil(PIECE);
    let steps = sizes.length / row * pieces;
    Work { method: Method::Rows, units: sizes.results, steps, least_steps_in_a_split: 1, cut: pieces, order: 0 }
}

fn columns(nest: &Nest, sizes: Sizes) -> Work {
    let row = nest.size(sizes.kept_dim);
    let lanes = LANES as u64;
    // Strided lanes come back to each line in the next steps, so then a panel must not have many.
    let is_strided = nest.inputs().iter().any(|input| input.steps[sizes.kept_dim].unsigned_abs() > 1);
    let widest = if is_strided { lanes * lanes } else { panel_vectors(nest) * lanes };
    let width = row.div_ceil(row.div_ceil(widest)).next_multiple_of(lanes);
    let panels = row.div_ceil(width);
    let height = nest.size(sizes.reduced_dim);
    Work {
        method: Method::Columns,
        units: sizes.results / row * panels,
        steps: sizes.length / height * height.div_ceil(BAND),
        least_steps_in_a_split: LEAST_BANDS_IN_A_SPLIT,
        cut: panels,
        order: width,
    }
}

fn groups(nest: &Nest, sizes: Sizes, group: u64) -> Work {
    let contiguous_in = |dim: usize| nest.inputs().iter().filter(|input| input.steps[dim].unsigned_abs() == 1).count();
    let teams_are_neighbours = sizes.results == 1 || contiguous_in(sizes.reduced_dim) >= contiguous_in(sizes.kept_dim);
    let busy_members = sizes.length.div_ceil(LEAST_STEPS_OF_A_MEMBER);
    let team = if teams_are_neighbours {
        busy_members.max(sizes.length.min(GPU_NEIGHBOURS)).next_power_of_two().min(group)
    } else {
        let least_teams = sizes.results.next_power_of_two().min(GPU_NEIGHBOURS).min(group);
        busy_members.next_power_of_two().min(group / least_teams)
    };
    Work {
        method: Method::Groups,
        units: sizes.results.div_ceil(group / team),
        steps: sizes.length,
        least_steps_in_a_split: team * LEAST_STEPS_OF_A_MEMBER,
        cut: team,
        order: teams_are_neighbours.into(),
    }
}
