data:
  events: {path: logs/events.csv}
  items: {path: logs/items.csv}
  users: {path: logs/users.csv, categorical: [home_region], numeric: [age]}

objectives:
  click: {role: engagement}
  watch_seconds: {kind: watch_time, observed: click, role: engagement}
  like: {observed: click}
  dismiss: {observed: click, negative: true}
  completed:
    expression: watch_seconds / duration_seconds >= 0.8
    role: engagement

plugins: [plugins.features, plugins.sources, plugins.rules, plugins.gates]
