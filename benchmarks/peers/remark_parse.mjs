// Parses a file as VisiMark does before it evaluates anything, which bounds VisiMark's time from below.
import { readFileSync } from "node:fs";
import remarkGfm from "remark-gfm";
import remarkParse from "remark-parse";
import { unified } from "unified";

console.log(unified().use(remarkParse).use(remarkGfm).parse(readFileSync(process.argv[2], "utf8")).children.length);
