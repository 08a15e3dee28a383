// The page's shaded views, in WebGL 2. viewer.py writes their data, and splats.py draws the same
// picture for the plot. Turning one view turns them all.

const DISC_VERTEX = `
layout(location = 0) in vec3 position;
layout(location = 1) in vec3 normal;
layout(location = 2) in float radius;
layout(location = 3) in float code;
uniform mat4 placement;
uniform mat3 axes;
uniform vec3 centre, toClip, light;
uniform vec2 radii;
uniform float zoom, radiusStep, cut, ambient, leastFacing;
uniform sampler2D palette;
flat out vec3 colour;
flat out vec2 slope;
flat out float pixels;
void main() {
  vec3 point = (placement * vec4(position, 1)).xyz;
  vec3 facing = normalize(axes * mat3(placement) * normal);
  if (facing.z < 0.0) facing = -facing;
  float lit = ambient + (1.1 - ambient) * max(dot(facing, light), 0.0);
  colour = lit * texelFetch(palette, ivec2(code, 0), 0).rgb;
  slope = -facing.xy / max(facing.z, leastFacing);
  pixels = clamp(zoom * radius * radiusStep * length(placement[0].xyz), radii.x, radii.y);
  gl_PointSize = 2.0 * pixels;
  bool hidden = code == 0.0 || radius == 0.0 || point.z > cut;
  gl_Position = hidden ? vec4(2, 2, 2, 1) : vec4(toClip * zoom * (axes * (point - centre)), 1);
}`;

const DISC_FRAGMENT = `
flat in vec3 colour;
flat in vec2 slope;
flat in float pixels;
uniform vec3 toClip;
out vec4 result;
void main() {
  vec2 offset = (gl_PointCoord - 0.5) * vec2(2, -2) * pixels;
  float rise = dot(slope, offset);
  if (pixels > 1.2 && dot(offset, offset) + rise * rise > pixels * pixels) discard;
  gl_FragDepth = gl_FragCoord.z + rise * toClip.z / 2.0;
  result = vec4(colour, 1);
}`;

const OUTLINE_VERTEX = `
void main() { gl_Position = vec4(gl_VertexID == 1 ? 3 : -1, gl_VertexID == 2 ? 3 : -1, 0, 1); }`;

const OUTLINE_FRAGMENT = `
uniform sampler2D colours, depths;
uniform float outline, outlineDepth;
out vec4 result;
float depth(ivec2 step) {
  ivec2 pixel = clamp(ivec2(gl_FragCoord.xy) + step, ivec2(0), textureSize(depths, 0) - 1);
  return texelFetch(depths, pixel, 0).r;
}
void main() {
  float own = depth(ivec2(0));
  vec4 around = vec4(depth(ivec2(2, 0)), depth(ivec2(-2, 0)), depth(ivec2(0, 2)), depth(ivec2(0, -2)));
  float steps = own < 1.0 ? dot(max(own - around, 0.0), vec4(1)) : 0.0;
  float kept = 1.0 - outline * (1.0 - exp(-steps / outlineDepth));
  result = vec4(kept * texelFetch(colours, ivec2(gl_FragCoord.xy), 0).rgb, 1);
}`;

const DEPTH_RANGE = 16; // either way from the centre, in units of the view's size

const bytesOf = text => Uint8Array.from(atob(text), c => c.charCodeAt(0));

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

class Painter {
  constructor(canvas, clouds, shading) {
    const gl = canvas.getContext("webgl2", {antialias: false, depth: false});
    if (!gl) throw new Error("no WebGL 2");
    Object.assign(this, {gl, clouds, shading, target: gl.createFramebuffer(), layers: new Map()});
    this.discs = this.program(DISC_VERTEX, DISC_FRAGMENT);
    this.outlines = this.program(OUTLINE_VERTEX, OUTLINE_FRAGMENT);
  }

  program(vertex, fragment) {
    const gl = this.gl, program = gl.createProgram();
    for (const [kind, source] of [[gl.VERTEX_SHADER, vertex], [gl.FRAGMENT_SHADER, fragment]]) {
      const shader = gl.createShader(kind);
      gl.shaderSource(shader, `#version 300 es\nprecision highp float;precision highp sampler2D;${source}`);
      gl.compileShader(shader);
      gl.attachShader(program, shader);
    }
    gl.linkProgram(program);
    if (!gl.getProgramParameter(program, gl.LINK_STATUS)) throw new Error(gl.getProgramInfoLog(program));
    return program;
  }

  // A uniform's type follows from the length of its value.
  set(program, uniforms) {
    const gl = this.gl;
    for (const [name, value] of Object.entries(uniforms)) {
      const place = gl.getUniformLocation(program, name), values = [value].flat();
      if (values.length > 4) gl[`uniformMatrix${Math.sqrt(values.length)}fv`](place, false, values);
      else gl[`uniform${values.length}fv`](place, values);
    }
  }

  texture(format, width, height) {
    const gl = this.gl, texture = gl.createTexture();
    gl.bindTexture(gl.TEXTURE_2D, texture);
    gl.texStorage2D(gl.TEXTURE_2D, 1, format, width, height);
    for (const filter of [gl.TEXTURE_MIN_FILTER, gl.TEXTURE_MAG_FILTER])
      gl.texParameteri(gl.TEXTURE_2D, filter, gl.NEAREST);
    return texture;
  }

  resize(width, height) {
    const gl = this.gl;
    if (this.colours && gl.canvas.width === width && gl.canvas.height === height) return;
    Object.assign(gl.canvas, {width, height});
    gl.viewport(0, 0, width, height);
    for (const texture of [this.colours, this.depths]) gl.deleteTexture(texture ?? null);
    this.colours = this.texture(gl.RGBA8, width, height);
    this.depths = this.texture(gl.DEPTH_COMPONENT24, width, height);
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.target);
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.COLOR_ATTACHMENT0, gl.TEXTURE_2D, this.colours, 0);
    gl.framebufferTexture2D(gl.FRAMEBUFFER, gl.DEPTH_ATTACHMENT, gl.TEXTURE_2D, this.depths, 0);
  }

  upload(layer) {
    const gl = this.gl, cloud = this.clouds[layer.cloud], array = gl.createVertexArray();
    gl.bindVertexArray(array);
    [
      [bytesOf(cloud.positions), 3, gl.UNSIGNED_SHORT],
      [bytesOf(cloud.normals), 3, gl.BYTE],
      [bytesOf(cloud.radii), 1, gl.UNSIGNED_BYTE],
      [layer.codes ? bytesOf(layer.codes) : new Uint8Array(cloud.count).fill(1), 1, gl.UNSIGNED_BYTE],
    ].forEach(([bytes, size, type], place) => {
      gl.bindBuffer(gl.ARRAY_BUFFER, gl.createBuffer());
      gl.bufferData(gl.ARRAY_BUFFER, bytes, gl.STATIC_DRAW);
      gl.enableVertexAttribArray(place);
      gl.vertexAttribPointer(place, size, type, false, 0, 0);
    });
    const palette = this.texture(gl.RGB8, 256, 1);
    gl.texSubImage2D(gl.TEXTURE_2D, 0, 0, 0, 256, 1, gl.RGB, gl.UNSIGNED_BYTE, bytesOf(layer.palette));
    this.layers.set(layer, {array, palette});
  }

  // `axes` are right, up and towards the eye; `zoom` is in pixels per unit.
  paint(layers, axes, centre, zoom, cut) {
    const {gl, shading} = this, depthPixels = DEPTH_RANGE * zoom;
    gl.bindFramebuffer(gl.FRAMEBUFFER, this.target);
    gl.enable(gl.DEPTH_TEST);
    gl.clearColor(1, 1, 1, 1);
    gl.clear(gl.COLOR_BUFFER_BIT | gl.DEPTH_BUFFER_BIT);
    gl.useProgram(this.discs);
    this.set(this.discs, {
      axes: [0, 1, 2].flatMap(column => axes.map(row => row[column])),
      toClip: [2 / gl.canvas.width, 2 / gl.canvas.height, -1 / depthPixels],
      centre, zoom, cut,
      light: shading.light, ambient: shading.ambient, radii: shading.radii,
      leastFacing: shading.least_facing,
    });
    for (const layer of layers) {
      if (!this.layers.has(layer)) this.upload(layer);
      const {array, palette} = this.layers.get(layer), cloud = this.clouds[layer.cloud];
      this.set(this.discs, {placement: layer.matrix, radiusStep: cloud.radius});
      gl.bindVertexArray(array);
      gl.bindTexture(gl.TEXTURE_2D, palette);
      gl.drawArrays(gl.POINTS, 0, cloud.count);
    }

    gl.bindFramebuffer(gl.FRAMEBUFFER, null);
    gl.bindVertexArray(null);
    gl.useProgram(this.outlines);
    this.set(this.outlines, {outline: shading.outline, outlineDepth: shading.outline_depth / depthPixels / 2});
    for (const [unit, name] of [[1, "depths"], [2, "colours"]]) {
      gl.activeTexture(gl.TEXTURE0 + unit);
      gl.bindTexture(gl.TEXTURE_2D, this[name]);
      gl.uniform1i(gl.getUniformLocation(this.outlines, name), unit);
    }
    gl.activeTexture(gl.TEXTURE0);
    gl.drawArrays(gl.TRIANGLES, 0, 3);
  }
}

class Viewer {
  // `turn` is the drag so far, and `all` the viewers that share it.
  constructor(element, view, data, turn, all) {
    Object.assign(this, {view, turn, all, centre: [0, 0, 0], magnified: 1});
    element.textContent = "";
    const bar = add(element, "div", {className: "controls"});
    this.canvas = add(element, "canvas");
    this.ruler = add(element, "div", {className: "ruler"});
    this.scale = add(element, "div", {className: "scale"});
    this.painter = new Painter(this.canvas, data.clouds, data.shading);

    const titles = Object.keys(view.looks);
    if (titles.length > 1) titles.forEach((title, index) => {
      const label = add(bar, "label", {className: "look"});
      const onchange = () => this.show(title);
      add(label, "input", {type: "radio", name: element.id, checked: index === 0, onchange});
      label.append(title);
    });
    this.legend = add(bar, "span");
    const {low, high, cut} = view.heights;
    const label = add(bar, "label", {className: "cut", textContent: "cut"});
    const oninput = () => this.redraw();
    const value = (cut - low) / (high - low || 1);
    this.cut = add(label, "input", {type: "range", min: 0, max: 1, step: "any", value, oninput});
    this.show(titles[0]);
    this.listen();
    this.draw();
    new ResizeObserver(() => this.redraw()).observe(this.canvas);
  }

  show(title) {
    this.legend.textContent = this.scale.textContent = "";
    this.boxes = this.view.looks[title].map(layer => {
      const label = add(this.legend, "label");
      const box = add(label, "input", {type: "checkbox", checked: true, onchange: () => this.redraw()});
      box.style.accentColor = layer.colours[layer.colours.length >> 1];
      label.append(layer.name);
      if (layer.scale) {
        add(this.scale, "b", {textContent: layer.scale.title});
        const ticks = add(this.scale, "div");
        ticks.style.borderImage = `linear-gradient(to top, ${layer.colours}) 1`;
        for (const textContent of layer.scale.labels) add(ticks, "span", {textContent});
      }
      return {layer, box};
    });
    this.redraw();
  }

  listen() {
    const {canvas, turn} = this;
    const slide = (right, down) => {
      const [across, up] = this.axes(), step = 1 / this.zoom();
      this.centre = this.centre.map((value, i) => value + step * (down * up[i] - right * across[i]));
    };
    let last;
    canvas.oncontextmenu = event => event.preventDefault();
    canvas.onpointerdown = event => { canvas.setPointerCapture(event.pointerId); last = event; };
    canvas.onpointermove = event => {
      if (!canvas.hasPointerCapture(event.pointerId)) return;
      const right = event.clientX - last.clientX, down = event.clientY - last.clientY;
      last = event;
      if (event.shiftKey || event.buttons > 1) return slide(right, down), this.redraw();
      const elevation = this.view.elevation + turn.elevation + down / 150;
      turn.elevation = Math.max(-Math.PI / 2, Math.min(Math.PI / 2, elevation)) - this.view.elevation;
      turn.azimuth -= right / 150;
      this.all.forEach(viewer => viewer.redraw());
    };
    canvas.onwheel = event => {
      event.preventDefault();
      const right = event.offsetX - canvas.clientWidth / 2, down = event.offsetY - canvas.clientHeight / 2;
      slide(-right, -down); // so that the point under the pointer stays there
      this.magnified = Math.max(0.2, Math.min(200, this.magnified * Math.exp(-event.deltaY / 500)));
      slide(right, down);
      this.redraw();
    };
    canvas.ondblclick = () => {
      Object.assign(this, {centre: [0, 0, 0], magnified: 1});
      Object.assign(turn, {azimuth: 0, elevation: 0});
      this.all.forEach(viewer => viewer.redraw());
    };
  }

  axes() {
    const {sin, cos} = Math;
    const a = this.view.azimuth + this.turn.azimuth, e = this.view.elevation + this.turn.elevation;
    return [
      [-sin(a), cos(a), 0],
      [-sin(e) * cos(a), -sin(e) * sin(a), cos(e)],
      [cos(e) * cos(a), cos(e) * sin(a), sin(e)],
    ];
  }

  // CSS pixels per unit.
  zoom() {
    const [width, height] = this.view.half;
    return this.magnified * Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height) / 2;
  }

  redraw() {
    this.queued ||= requestAnimationFrame(() => { this.queued = 0; this.draw(); });
  }

  draw() {
    const {canvas, view} = this, density = Math.max(devicePixelRatio, 1.5), zoom = this.zoom();
    if (!canvas.clientWidth || !canvas.clientHeight) return;
    this.painter.resize(Math.round(density * canvas.clientWidth), Math.round(density * canvas.clientHeight));
    const layers = this.boxes.filter(({box}) => box.checked).map(({layer}) => layer);
    const share = this.cut.valueAsNumber, {low, high} = view.heights;
    const cut = share < 1 ? low + share * (high - low) : 1e9;
    this.painter.paint(layers, this.axes(), this.centre, density * zoom, cut);

    const room = 120 * view.unit / zoom, decade = 10 ** Math.floor(Math.log10(room));
    const length = decade * [5, 2, 1].find(times => times * decade <= room || times === 1);
    this.ruler.textContent = Number(length.toPrecision(1));
    this.ruler.style.width = `${length * zoom / view.unit}px`;
  }
}

function drawViews(data) {
  const turn = {azimuth: 0, elevation: 0}, all = [];
  for (const [id, view] of Object.entries(data.views)) {
    const element = document.getElementById(id);
    all.push(new Viewer(element, view, data, turn, all));
    element.classList.add("drawn");
  }
}
