"""The few kinds of panel and variable that the dashboards are made of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar, Union

from grafana_foundation_sdk.builders import common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

RATIO = "percentunit"
_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
Panels = list[Union[stat.Panel, table.Panel, timeseries.Panel, heatmap.Panel]]
_Panel = TypeVar("_Panel", stat.Panel, table.Panel, timeseries.Panel, heatmap.Panel)


class Column(NamedTuple):
    title: str
    unit: str
    query: str


def page(name: str, description: str, since: str, panels: Panels) -> dashboard.Dashboard:
    """A dashboard with the variables and links that all have."""
    others = dashboard.DashboardLink("mfud").type(model.DashboardLinkType.DASHBOARDS).tags(["mfud"])
    built = (
        dashboard.Dashboard(f"mfud / {name}")
        .uid(f"mfud-{name.lower()}")
        .description(description)
        .tags(["mfud"])
        .time(f"now-{since}", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("namespace", "Namespace", "mfud_build_info", all_value=".*"))
    )
    for number, panel in enumerate(panels, 1):
        built.with_panel(panel.id(number))
    return built


def variable(label: str, title: str, series: str, all_value: str | None = None) -> dashboard.QueryVariable:
    """A choice among the values of `label`. All is a pattern, so that it also matches series without the label."""
    choice = (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(_SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )
    if all_value is None:
        return choice
    return choice.include_all(True).all_value(all_value).current(model.VariableOption(text="All", value="$__all"))


def marks(name: str, query: str, title: str, text: str) -> dashboard.AnnotationQuery:
    """Marks on every graph, for as long as `query` has a result."""
    annotation = dashboard.AnnotationQuery().name(name).datasource(_SOURCE).enable(True).icon_color("red")
    return annotation.expr(query).step("30s").title_format(title).text_format(text)


def figure(title: str, description: str, unit: str, query: str) -> stat.Panel:
    """The present value alone: an older one would pass for it while the figure is withheld."""
    return (
        _titled(stat.Panel(), title, description, unit)
        .span(4)
        .height(4)
        .with_target(_query(0, query).instant())
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.NONE)
        .no_value("unknown")
    )


def graph(title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    """Lines over time, given as queries by their legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
    return (
        _titled(timeseries.Panel(), title, description, unit)
        .span(width)
        .height(8)
        .targets([_query(i, query).legend_format(name).range() for i, (name, query) in enumerate(queries.items())])
        .legend(legend.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
        .show_points(kinds.VisibilityMode.NEVER)
        .axis_soft_min(0)
    )


def stack(title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(kinds.StackingMode.NORMAL)
    return graph(title, description, unit, queries, width).stacking(stacking).fill_opacity(70).line_width(0)


def rank_map(title: str, description: str, query: str, colors: str) -> heatmap.Panel:
    """A row for each rank, coloured by a ratio."""
    return (
        _titled(heatmap.Panel(), title, description, RATIO)
        .span(12)
        .height(10)
        .max_data_points(120)
        .with_target(_query(0, query).legend_format("{{rank}}").range())
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(kinds.HeatmapCellLayout.UNKNOWN))
        .y_axis(heatmap.YAxisConfig().unit("none").axis_label("Rank").reverse(True))
        .cell_values(heatmap.CellValues().unit(RATIO).decimals(1))
        .color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme(colors).steps(64).min(0))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def listing(title: str, description: str, columns: Sequence[Column], links: Mapping[str, str]) -> table.Panel:
    """A row for each set of labels, ranked by the first column. `links` leads from a label to a dashboard's address."""
    names = {f"Value #{_letter(i)}": column.title for i, column in enumerate(columns)}
    names["Value"] = columns[0].title  # what Grafana calls it when only one query has data
    organize = {"excludeByName": {"Time": True}, "renameByName": names}
    panel = (
        _titled(table.Panel(), title, description, "none")
        .span(24)
        .height(9)
        .targets([_query(i, column.query).instant().format(PromQueryFormat.TABLE) for i, column in enumerate(columns)])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=organize))
        .sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
    )
    for column in columns:
        panel.override_by_name(column.title, [model.DynamicConfigValue("unit", column.unit)])
    for label, address in links.items():
        link = {"title": "Open", "url": f"{address}&${{datasource:queryparam}}&${{__url_time_range}}"}
        panel.override_by_name(label, [model.DynamicConfigValue("links", [link])])
    return panel


def row_link(name: str, label: str) -> str:
    """The address of a dashboard, for the namespace and the `label` of a table's row."""
    values = (f"var-{key}=${{__data.fields.{key}:percentencode}}" for key in ("namespace", label))
    return f"/d/mfud-{name}?{'&'.join(values)}"


def _titled(panel: _Panel, title: str, description: str, unit: str) -> _Panel:
    return panel.title(title).description(description).unit(unit).datasource(_SOURCE)


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(_letter(index)).datasource(_SOURCE).expr(expression)


def _letter(index: int) -> str:
    return chr(ord("A") + index)
