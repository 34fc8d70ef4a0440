"""The few kinds of panel and variable that the dashboards are made of."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar, Union

from grafana_foundation_sdk.builders import bargauge, common, dashboard, heatmap, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from dashboards.meanings import CAUSES, COLORS

RATIO = "percentunit"
_SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="${datasource}")
Panels = list[Union[stat.Panel, table.Panel, timeseries.Panel, heatmap.Panel, bargauge.Panel]]
_Panel = TypeVar("_Panel", stat.Panel, table.Panel, timeseries.Panel, heatmap.Panel, bargauge.Panel)
Words = Mapping[float, tuple[str, str]]  # the word and the colour that stand for each value
_DECIMALS = {RATIO: 1, "short": 2, "hertz": 2}
# In pixels, by title. Other columns share the rest, which Grafana's least width of 150 would push out of sight.
_WIDTHS = {"State": 110, "Health": 100, "Cause": 190, "Culprit": 220, "Model": 210, "Device": 75, "Rank": 65}


class Column(NamedTuple):
    title: str
    unit: str
    query: str
    words: Words | None = None


def page(name: str, description: str, since: str, panels: Panels, **folded: Panels) -> dashboard.Dashboard:
    """A dashboard with the data source and links that all have. Each of `folded` is a row that opens on a click."""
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
    )
    numbers = itertools.count(1)
    for panel in panels:
        built.with_panel(panel.id(next(numbers)))
    for title, inside in folded.items():
        row = dashboard.Row(title).id(next(numbers))
        for panel in inside:
            row.with_panel(panel.id(next(numbers)))
        built.with_row(row.collapsed(True))
    return built


def price() -> dashboard.TextBoxVariable:
    zero = model.VariableOption(text="0", value="0")
    return dashboard.TextBoxVariable("price").label("Price of a device-hour").default_value("0").current(zero)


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


def figure(title: str, description: str, unit: str, query: str, width: int = 3) -> stat.Panel:
    """The present value alone: an older one would pass for it while the figure is withheld."""
    return (
        _titled(stat.Panel(), title, description, unit)
        .span(width)
        .height(3)
        .decimals(_DECIMALS.get(unit, 0))
        .with_target(_query(0, query).legend_format("{{text}}").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .text(common.VizTextDisplayOptions().value_size(30))
        .justify_mode(kinds.BigValueJustifyMode.CENTER)
        .graph_mode(kinds.BigValueGraphMode.NONE)
        .color_mode(kinds.BigValueColorMode.NONE)
        .no_value("-")
    )


def cost(device_hours: str) -> stat.Panel:
    description = "Those device-hours at the price that is set at the top."
    return figure("Cost", description, "short", f"{device_hours} * ($price + 0) > 0").no_value("No price")


def alarm(title: str, description: str, query: str, color: str) -> stat.Panel:
    """A count that takes on `color` unless it is zero."""
    steps = [model.Threshold(value=None, color="transparent"), model.Threshold(value=1, color=color)]
    thresholds = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)
    panel = figure(title, description, "none", query).color_mode(kinds.BigValueColorMode.BACKGROUND_SOLID)
    return panel.thresholds(thresholds)


def verdict(title: str, description: str, query: str, words: Words) -> stat.Panel:
    """The word for a value, on its colour."""
    panel = figure(title, description, "none", query, width=6).mappings([_mapping(words)])
    return panel.color_mode(kinds.BigValueColorMode.BACKGROUND_SOLID).color_scheme(_fixed("transparent"))


def phrase(title: str, description: str, query: str) -> stat.Panel:
    """The label `text` of the query's result, in words if it is a kind of cause."""
    return (
        figure(title, description, "none", query, width=9)
        .targets([_query(0, query).instant().format(PromQueryFormat.TABLE)])
        .reduce_options(common.ReduceDataOptions().calcs(["last"]).fields("/^text$/"))
        .mappings([_cause_mapping()])
    )


def bars(title: str, description: str, name: str, query: str, width: int = 8) -> bargauge.Panel:
    """A bar for each series, named by the label `name`."""
    panel = (
        _titled(bargauge.Panel(), title, description, "short")
        .span(width)
        .height(8)
        .decimals(2)
        .min(0)
        .with_target(_query(0, f"sort_desc({query})").legend_format(f"{{{{{name}}}}}").instant())
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .orientation(kinds.VizOrientation.HORIZONTAL)
        .display_mode(kinds.BarGaugeDisplayMode.BASIC)
        .name_placement(kinds.BarGaugeNamePlacement.LEFT)
        .value_mode(kinds.BarGaugeValueMode.TEXT)
        .text(common.VizTextDisplayOptions().title_size(11).value_size(16))
        .sizing(kinds.BarGaugeSizing.MANUAL)
        .min_viz_height(16)
        .max_viz_height(28)
        .color_scheme(_fixed("blue"))
    )
    # Grafana leaves out the name of a lone bar, unless it is set here.
    return _colored(panel.display_name(f"${{__field.labels.{name}}}"), COLORS.get(name, {}))


def graph(title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    """Lines over time, given as queries by their legend."""
    legend = common.VizLegendOptions().show_legend(True).display_mode(kinds.LegendDisplayMode.LIST)
    tooltip = common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI).sort(kinds.SortOrder.DESCENDING)
    panel = (
        _titled(timeseries.Panel(), title, description, unit)
        .span(width)
        .height(8)
        .targets([_query(i, query).legend_format(name).range() for i, (name, query) in enumerate(queries.items())])
        .legend(legend.placement(kinds.LegendPlacement.BOTTOM))
        .tooltip(tooltip)
        .show_points(kinds.VisibilityMode.NEVER)
        .line_width(2)
        .axis_soft_min(0)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
    )
    for name in queries:
        _colored(panel, COLORS.get(name.strip("{}"), {}))
        if name in COLORS["line"]:
            _colored(panel, {name: COLORS["line"][name]})
        if name in ("Baseline", "Cap"):
            dashes = kinds.LineStyle(fill="dash", dash=[6, 6])
            panel.override_by_name(name, [model.DynamicConfigValue("custom.lineStyle", dashes)])
    return panel


def counts(panel: timeseries.Panel) -> timeseries.Panel:
    """For whole numbers that are mostly zero."""
    return panel.line_interpolation(kinds.LineInterpolation.STEP_AFTER).decimals(0).axis_soft_max(1)


def by_name(panel: timeseries.Panel) -> timeseries.Panel:
    """Each series keeps its colour, whichever others come and go."""
    return panel.color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC_BY_NAME))


def stack(title: str, description: str, unit: str, queries: Mapping[str, str], width: int = 12) -> timeseries.Panel:
    stacking = common.StackingConfig().mode(kinds.StackingMode.NORMAL)
    return graph(title, description, unit, queries, width).stacking(stacking).fill_opacity(70).line_width(0)


def rank_map(title: str, description: str, query: str, colors: str, most: float) -> heatmap.Panel:
    """A row for each rank, coloured by a ratio. The scale ends at `most`, or noise would fill it."""
    scale = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme(colors).steps(64)
    return (
        _titled(heatmap.Panel(), title, description, RATIO)
        .span(8)
        .height(8)
        .max_data_points(120)
        .with_target(_query(0, query).legend_format("{{rank}}").range())
        .calculate(False)
        .rows_frame(heatmap.RowsHeatmapOptions().layout(kinds.HeatmapCellLayout.UNKNOWN))
        .y_axis(heatmap.YAxisConfig().unit("none").axis_label("Rank").reverse(True))
        .cell_values(heatmap.CellValues().unit(RATIO).decimals(1))
        .color(scale.min(0).max(most))
        .tooltip(heatmap.HeatmapTooltip().mode(kinds.TooltipDisplayMode.SINGLE))
        .show_legend()
    )


def listing(
    title: str, description: str, labels: Mapping[str, str], columns: Sequence[Column], links: Mapping[str, str]
) -> table.Panel:
    """A row for each set of `labels`, given with their titles, ranked by the first column.

    A first column of words stands before the labels. `links` leads from a label to a dashboard's address.
    """
    names = {f"Value #{_letter(i)}": column.title for i, column in enumerate(columns)}
    names["Value"] = columns[0].title  # what Grafana calls it when only one query has data
    first, others = ["Value", "Value #A"], list(names)[1:-1]
    fields = [*first, *labels, *others] if columns[0].words else [*labels, *first, *others]
    order = {name: position for position, name in enumerate(fields)}
    organize = {"excludeByName": {"Time": True}, "indexByName": order, "renameByName": {**labels, **names}}
    panel = (
        _titled(table.Panel(), title, description, "none")
        .span(24)
        .height(9)
        .targets([_query(i, column.query).instant().format(PromQueryFormat.TABLE) for i, column in enumerate(columns)])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(model.DataTransformerConfig(id_val="organize", options=organize))
        .sort_by([common.TableSortByFieldState().display_name(columns[0].title).desc(True)])
        .min_width(80)
    )
    for name in [*labels.values(), *(column.title for column in columns)]:
        if name in _WIDTHS:
            panel.override_by_name(name, [model.DynamicConfigValue("custom.width", _WIDTHS[name])])
    if "cause" in labels:
        panel.override_by_name(labels["cause"], [model.DynamicConfigValue("mappings", [_cause_mapping()])])
    for column in columns:
        settings: dict[str, object] = {"unit": column.unit, "decimals": _DECIMALS.get(column.unit, 0)}
        if column.words:
            cell = {"type": "color-background", "mode": "basic"}
            settings.update(
                {"mappings": [_mapping(column.words)], "custom.cellOptions": cell, "custom.align": "center"}
            )
            settings["color"] = _fixed("transparent").build()
        panel.override_by_name(column.title, [model.DynamicConfigValue(*setting) for setting in settings.items()])
    for label, address in links.items():
        link = {"title": "Open", "url": f"{address}&${{datasource:queryparam}}&${{__url_time_range}}"}
        panel.override_by_name(labels[label], [model.DynamicConfigValue("links", [link])])
    return panel


def row_link(name: str, *labels: str) -> str:
    """The address of a dashboard, for these labels of a table's row."""
    values = (f"var-{key}=${{__data.fields.{key}:percentencode}}" for key in labels)
    return f"/d/mfud-{name}?{'&'.join(values)}"


def _fixed(color: str) -> dashboard.FieldColor:
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(color)


def _colored(panel: _Panel, colors: Mapping[str, str]) -> _Panel:
    for name, color in colors.items():
        panel.override_by_name(name, [model.DynamicConfigValue("color", _fixed(color).build())])
    return panel


def _mapping(words: Words) -> model.ValueMap:
    return model.ValueMap({str(value): model.ValueMappingResult(*word) for value, word in words.items()})


def _cause_mapping() -> model.ValueMap:
    return model.ValueMap({kind: model.ValueMappingResult(words) for kind, (words, _) in CAUSES.items()})


def _titled(panel: _Panel, title: str, description: str, unit: str) -> _Panel:
    return panel.title(title).description(description).unit(unit).datasource(_SOURCE)


def _query(index: int, expression: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(_letter(index)).datasource(_SOURCE).expr(expression)


def _letter(index: int) -> str:
    return chr(ord("A") + index)
